"""The bytes that each token stands for. With it, a store is read and decoded without any tokeniser library."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from k3train.data.arrays import bounds, flatten
from k3train.errors import require

CHUNK = 1 << 20


class Vocabulary:
    def __init__(self, pieces: pa.LargeBinaryArray, end_of_text: int) -> None:
        """`pieces` has each id's bytes. Those of special tokens are empty."""
        self.pieces, self.end_of_text = pieces, end_of_text
        self.size = len(pieces)
        self.dtype = np.dtype("<u2" if self.size <= 1 << 16 else "<u4")
        self.token_bytes = np.diff(flatten(pieces)[1]).astype(np.int32)

    def decode(self, tokens: np.ndarray) -> bytes:
        steps = range(0, len(tokens), CHUNK)  # Arrow takes 8 bytes a token on the way
        return b"".join(flatten(self.pieces.take(tokens[start : start + CHUNK]))[0].data for start in steps)

    def texts(self, tokens: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of documents of `counts` tokens each, end to end, and each one's bounds in them."""
        data, edges = flatten(self.pieces.take(tokens))
        return data, edges[bounds(counts)]

    def spell(self, text: str) -> list[int]:
        """Tokens that decode to a short text, by longest match. A tokeniser may choose others."""
        rest, tokens = text.encode(), []
        while rest:
            size = next((size for size in range(len(rest), 0, -1) if rest[:size] in self._ids), 0)
            require(size, f"The tokeniser has no token for {rest[:1]!r}, which synthetic tasks need: set synthetic=0.")
            tokens.append(self._ids[rest[:size]])
            rest = rest[size:]
        return tokens

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.pieces.to_pylist())}
