"""Text to tokens: bytes, or a tokenizer.json or K3's tiktoken file, through gigatoken wherever it can.

Special tokens are never matched in text, so an end-of-text marker written inside a document stays plain text.
"""

import json
import re
import uuid
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from k3train.data.arrays import flatten, unflatten
from k3train.data.prepare.tokenizer_files import ALPHABET, CONFIG_FILE, JSON_FILE, TIKTOKEN_FILE
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError, require

END_OF_TEXT_NAMES = ("[EOS]", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
MEDIA_NAMES = {
    "begin": "<|media_begin|>",
    "content": "<|media_content|>",
    "end": "<|media_end|>",
    "pad": "<|media_pad|>",
}
"""In the order of K3's ids."""
K3_RESERVED, K3_FIRST_MEDIA = 256, 18
PIECE = 1 << 20
LONG_TEXT = 4096
RELOAD_AFTER = 48 << 20
"""gigatoken remembers every distinct word it meets, so it is loaded afresh after this many bytes."""
LIKELY_CUT = re.compile(rb"(?<=\S)[ \n]|(?<=\S\n)\S|(?<=\w)[,;]|\xe3\x80\x82")


class _General:
    """Hugging Face's tokenizers, for what gigatoken refuses: Unigram, WordPiece, or a BPE that lacks some bytes."""

    def __init__(self, path: Path) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._is_byte_level = isinstance(self._tokenizer.decoder, tokenizers.decoders.ByteLevel)

    def encode(self, text: str | bytes) -> np.ndarray:
        text = text.decode() if isinstance(text, bytes) else text
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.uint32)

    @property
    def vocab(self) -> dict[int, bytes]:
        """What each token adds to a text. Decoding it alone would lose its leading space."""
        decode, opening = self._tokenizer.decode, self.encode("a").tolist()
        names = self._tokenizer.get_vocab()
        pieces = {token: decode([*opening, token])[len(decode(opening)) :].encode() for token in names.values()}
        if self._is_byte_level:  # a token may be part of a character
            unwritten = {character: byte for byte, character in ALPHABET.items()}
            for name, token in self._tokenizer.get_vocab(with_added_tokens=False).items():
                pieces[token] = name.translate(unwritten).encode("latin-1", "replace")
        return pieces


class Tokenizer:
    def __init__(self, folder: Path, end_of_text: int | None = None) -> None:
        """`folder` holds the tokeniser's files. With none, tokens are bytes."""
        self.folder, self._encoded = folder, 0
        self._identity = (folder, end_of_text, uuid.uuid4())
        try:
            self._backend, special = self._load()
        except Exception as error:  # tokenizers raises the base class
            reason = str(error).partition("\n")[0]
            raise UserError(f"Cannot load the tokeniser: {reason}. Set tokenizer= to a valid file.") from None
        self.special = special
        self.is_slow = isinstance(self._backend, _General)
        pieces = {byte: bytes([byte]) for byte in range(256)} if self._backend is None else self._backend.vocab
        pieces |= dict.fromkeys(special.values(), b"")
        size = max(pieces) + 1
        if end_of_text is None:
            end_of_text = next((special[name] for name in END_OF_TEXT_NAMES if name in special), size)
        require(0 <= end_of_text <= size, f"end_of_text={end_of_text} is not an id of the tokeniser: use 0 to {size}.")
        table = [pieces.get(token, b"") for token in range(max(size, end_of_text + 1))]
        table[end_of_text] = b""
        self.vocabulary = Vocabulary(pa.array(table, pa.large_binary()), end_of_text)

    def __reduce__(self) -> tuple[Any, ...]:
        """Sent to a worker with every task, it is loaded there once."""
        return _loaded, self._identity

    def _load(self) -> tuple[Any, dict[str, int]]:
        """The library's tokeniser without the special tokens, and their ids."""
        if not any(self.folder.glob("*")):
            return None, {}
        import gigatoken

        if (self.folder / JSON_FILE).exists():
            description = json.loads((self.folder / JSON_FILE).read_bytes())
            added = description.get("added_tokens") or []
            description["added_tokens"] = [token for token in added if not token["special"]]
            special = {token["content"]: token["id"] for token in added if token["special"]}
            try:
                return gigatoken.Tokenizer.from_json(json.dumps(description)), special
            except (ValueError, RuntimeError):
                return _General(self.folder / JSON_FILE), special
        backend = gigatoken.Tokenizer.from_tiktoken(self.folder / TIKTOKEN_FILE, "kimi")
        special = {"[EOS]": backend.vocab_size + 1, "the last reserved id": backend.vocab_size + K3_RESERVED - 1}
        special |= {name: backend.vocab_size + i for i, name in enumerate(MEDIA_NAMES.values(), K3_FIRST_MEDIA)}
        if (self.folder / CONFIG_FILE).exists():
            named = json.loads((self.folder / CONFIG_FILE).read_bytes()).get("added_tokens_decoder", {})
            special |= {token["content"]: int(number) for number, token in named.items()}
        return backend, special

    def encode(self, texts: pa.LargeBinaryArray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of all texts end to end, and each text's count."""
        data, edges = flatten(texts)
        if self._backend is None:
            return data.astype(self.vocabulary.dtype), np.diff(edges)
        if self._encoded > RELOAD_AFTER:
            self._backend, self._encoded = None, 0
            self._backend = self._load()[0]
        self._encoded += len(data)
        # A call for the batch repays its overhead only on many short texts.
        if self.is_slow or len(texts) == 1 or len(data) > LONG_TEXT * len(texts):
            each = [self._backend.encode(text) for text in texts.to_pylist()]
            return np.concatenate(each, dtype=self.vocabulary.dtype, casting="unsafe"), np.array(list(map(len, each)))
        layout = self._backend.encode_batch(texts.to_pylist(), parallel=False).layout
        return layout.content.data.astype(self.vocabulary.dtype), np.diff(layout.offsets.data)

    def encode_long(self, text: np.ndarray) -> Iterator[np.ndarray]:
        """The tokens of one text of any size, a piece at a time. They are the same as for the whole."""
        start = 0
        for target in range(PIECE, len(text), PIECE):
            if (cut := self._cut_after(text, target)) is not None:
                yield self._encode_one(text[start:cut])
                start = cut
        yield self._encode_one(text[start:])

    def _encode_one(self, text: np.ndarray) -> np.ndarray:
        return self.encode(unflatten(text, np.array([0, len(text)])))[0]

    def _cut_after(self, text: np.ndarray, target: int) -> int | None:
        """A word boundary where this tokeniser is seen to give the same tokens with and without a cut."""
        if self._backend is None:
            return target
        for match in islice(LIKELY_CUT.finditer(text[target : target + PIECE // 2].tobytes()), 16):
            cut = target + match.start()
            sides = (text[max(cut - 512, 0) : cut], text[cut : cut + 512])
            left, right = (side.tobytes().decode(errors="ignore") for side in sides)
            encode = self._backend.encode
            if np.array_equal(np.concatenate([encode(left), encode(right)]), encode(left + right)):
                return cut
        return None


@lru_cache(maxsize=1)
def _loaded(folder: Path, end_of_text: int | None, original: uuid.UUID) -> Tokenizer:
    return Tokenizer(folder, end_of_text)
