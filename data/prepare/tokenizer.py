"""Text to tokens: bytes, or a tokenizer.json or K3's tiktoken file through gigatoken.

Special tokens are never matched in text, so an end-of-text marker written inside a document stays plain text.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from k3train.data.arrays import flatten, unflatten
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError, require

JSON_FILE, TIKTOKEN_FILE, CONFIG_FILE = "tokenizer.json", "tiktoken.model", "tokenizer_config.json"
END_OF_TEXT_NAMES = ("[EOS]", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
K3_RESERVED = 256
PIECE = 1 << 20
LONG_TEXT = 4096
RELOAD_AFTER = 48 << 20
"""gigatoken remembers every distinct word it meets, so it is loaded afresh after this many bytes."""
LIKELY_CUT = re.compile(rb"(?<=\S)[ \n]|(?<=\S\n)\S|(?<=\w)[,;]|\xe3\x80\x82")


class Tokenizer:
    def __init__(self, folder: Path, end_of_text: int | None = None) -> None:
        """`folder` holds the tokeniser's files. With none, tokens are bytes."""
        self.folder, self._encoded = folder, 0
        self._identity = (folder, end_of_text, uuid.uuid4())
        try:
            self._backend, special = self._load()
        except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, OSError) as error:
            raise UserError(f"Cannot load the tokeniser: {error}. Set tokenizer= to a BPE tokeniser.") from None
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
            return gigatoken.Tokenizer.from_json(json.dumps(description)), special
        backend = gigatoken.Tokenizer.from_tiktoken(self.folder / TIKTOKEN_FILE, "kimi")
        special = {"[EOS]": backend.vocab_size + 1, "the last reserved id": backend.vocab_size + K3_RESERVED - 1}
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
        if len(data) > LONG_TEXT * len(texts):  # here a call for each text is faster than one for the batch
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


def local_files(name: str) -> list[Path]:
    """The tokeniser file that `name` is or holds, and its config if there is one. Empty for a hub name."""
    path = Path(name).expanduser()
    if name == "bytes" or not path.exists():
        return []
    main = next((path / file for file in (JSON_FILE, TIKTOKEN_FILE) if (path / file).exists()), path)
    require(
        main.is_file() and (main.suffix == ".json" or main.name == TIKTOKEN_FILE),
        f"tokenizer={name} is not a tokeniser: give a {JSON_FILE}, K3's {TIKTOKEN_FILE}, or their folder.",
    )
    return [file for file in (main, main.with_name(CONFIG_FILE)) if file.exists()]


def fetch(name: str, folder: Path) -> None:
    """Copies a tokeniser's files into `folder`, from a path or from the Hugging Face hub."""
    main, *config = local_files(name) or _download(name)
    shutil.copyfile(main, folder / (TIKTOKEN_FILE if main.name == TIKTOKEN_FILE else JSON_FILE))
    for file in config:
        shutil.copyfile(file, folder / CONFIG_FILE)


def _download(name: str) -> list[Path]:
    from gigatoken.gigatoken_rs import hub_file, looks_like_repo_id

    choices = "use bytes, bpe:SIZE, the path of a tokeniser, or a hub name such as openai-community/gpt2"
    require(looks_like_repo_id(name), f"tokenizer={name} does not exist: {choices}.")
    files: list[Path] = []
    problems = []
    for file in (JSON_FILE, TIKTOKEN_FILE, CONFIG_FILE):
        if file == TIKTOKEN_FILE and files:
            continue
        try:
            files.append(Path(hub_file(name, file)))
        except (OSError, RuntimeError, ValueError) as error:
            problems.append(error)
            if file == TIKTOKEN_FILE:
                raise UserError(
                    f"tokenizer={name} is neither here nor on the hub ({problems[0]}): {choices}."
                ) from None
    return files


def train(name: str, texts: list[bytes], folder: Path) -> None:
    """Writes a byte-level BPE with the number of ids in `name`, the last of them end-of-text."""
    from gigatoken import train_bpe

    size = name.removeprefix("bpe:")
    require(size.isdecimal() and int(size) > 257, f"tokenizer={name} has no valid size: use bpe:258 or more.")
    pieces, merges = train_bpe(b"\n".join(texts), int(size) - 1, [])
    # A tokenizer.json writes each byte as a character: a printable one as itself, the others from U+0100 on.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = {byte: 256 + i for i, byte in enumerate(byte for byte in range(256) if byte not in printable)}

    def written(piece: bytes) -> str:
        return piece.decode("latin-1").translate(alphabet)

    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": len(pieces), "content": "<|endoftext|>", "special": True, **flags}],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {written(piece): token for token, piece in sorted(pieces.items())},
            "merges": [[written(left), written(right)] for left, right in merges],
        },
    }
    (folder / JSON_FILE).write_text(json.dumps(description), encoding="utf-8")
