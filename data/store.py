"""The token store: a folder of memory-mapped tokens with an Arrow index. docs/data.md describes the format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from k3train.errors import UserError

VERSION = 1
MANIFEST, TOKENS, INDEX, TOKEN_BYTES = "store.json", "tokens.bin", "index.arrow", "token_bytes.npy"
INDEX_SCHEMA = pa.schema(
    {"id": pa.large_string(), "source": pa.int32(), "start": pa.int64(), "size": pa.int64(), "held_out": pa.bool_()}
)

Split = Literal["train", "held_out"]


class Documents(NamedTuple):
    """Documents of a store. Each is `tokens[start : start + size]`: an end-of-text token and then its text."""

    starts: np.ndarray
    sizes: np.ndarray
    sources: np.ndarray


def is_store(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class TokenStore:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            self._open()
        except (OSError, ValueError, KeyError) as error:
            raise UserError(f"Cannot open the token store {folder}: {error}. Delete it and prepare it again.") from None

    def _open(self) -> None:
        manifest = json.loads((self.folder / MANIFEST).read_text(encoding="utf-8"))
        if manifest["version"] != VERSION:
            raise ValueError(f"its format is version {manifest['version']}, and this k3train reads version {VERSION}")
        for name, size in manifest["file_sizes"].items():
            if (found := (self.folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes instead of {size}")
        self.fingerprint: str = manifest["fingerprint"]
        self.vocab_size: int = manifest["vocab_size"]
        self.end_of_text: int = manifest["end_of_text"]
        self.sources: list[str] = manifest["sources"]
        # These count positions: a document's text and its end-of-text token.
        self.train_tokens: int = manifest["train_tokens"]
        self.held_out_tokens: int = manifest["held_out_tokens"]
        self.tokens = np.asarray(np.memmap(self.folder / TOKENS, manifest["dtype"], mode="r"))
        self.token_bytes: np.ndarray = np.load(self.folder / TOKEN_BYTES)
        self.index: pa.Table = pa.ipc.open_file(pa.memory_map(str(self.folder / INDEX))).read_all()

    def split(self, split: Split) -> Documents:
        chosen = self.index["held_out"].to_numpy() == (split == "held_out")
        return Documents(*(self.index[name].to_numpy()[chosen] for name in ("start", "size", "source")))

    def documents(self, split: Split) -> Iterator[np.ndarray]:
        """The tokens of each document's text, without end-of-text."""
        starts, sizes, _ = self.split(split)
        for start, size in zip(starts, sizes, strict=True):
            yield self.tokens[start + 1 : start + size]
