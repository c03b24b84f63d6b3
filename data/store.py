"""The token store: a folder of memory-mapped tokens with an Arrow index. docs/data.md describes the format."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from k3train.data.media.items import Markers, Media, Text
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError, require

VERSION, MEDIA_VERSION = 1, 2
"""Only a store with images or video has the later version, which a k3train that knows only text refuses."""
MANIFEST, TOKENS, INDEX, VOCABULARY = "store.json", "tokens.bin", "index.arrow", "vocabulary.arrow"
PICTURES, ITEMS = "media.bin", "media.arrow"
TEXT_FILES, MEDIA_FILES = (TOKENS, INDEX, VOCABULARY), (PICTURES, ITEMS)
INDEX_SCHEMA = pa.schema({"id": pa.large_string(), "source": pa.int32(), "start": pa.int64(), "size": pa.int64()})

Split = Literal["train", "held_out"]


class Documents(NamedTuple):
    """Documents of a store. Each is `tokens[start : start + size]`: an end-of-text token and then its text."""

    starts: np.ndarray
    sizes: np.ndarray
    sources: np.ndarray


def is_store(folder: Path) -> bool:
    """A user's own store.json does not make one."""
    return (folder / MANIFEST).is_file() and any((folder / name).exists() for name in TEXT_FILES)


def read_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def write_table(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write(table)


class TokenStore:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            self._open()
        except UserError:
            raise
        except (FileNotFoundError, ValueError, KeyError) as error:
            raise UserError(f"The token store {folder} is damaged: {error}. Delete it and prepare it again.") from None
        except OSError as error:
            raise UserError(f"Cannot read the token store {folder}: {error}.") from None

    def _open(self) -> None:
        self.manifest = manifest = json.loads((self.folder / MANIFEST).read_text(encoding="utf-8"))
        require(
            manifest["version"] in (VERSION, MEDIA_VERSION),
            f"The token store {self.folder} is in format version {manifest['version']}: upgrade k3train to read it.",
        )
        for name, size in manifest["file_sizes"].items():
            if (found := (self.folder / name).stat().st_size) != size:
                raise ValueError(f"{name} has {found} bytes instead of {size}")
        self.fingerprint: str = manifest["fingerprint"]
        self.end_of_text: int = manifest["end_of_text"]
        self.sources: list[str] = manifest["sources"]
        # These count positions: a document's text and its end-of-text token.
        self.train_tokens: int = manifest["train_tokens"]
        self.held_out_tokens: int = manifest["held_out_tokens"]
        self.tokens = np.asarray(np.memmap(self.folder / TOKENS, manifest["dtype"], mode="r"))
        self.index = read_table(self.folder / INDEX)
        self.vocabulary = Vocabulary(read_table(self.folder / VOCABULARY)["bytes"].combine_chunks(), self.end_of_text)
        self.vocab_size = self.vocabulary.size
        self.media: Media | None = None
        if manifest["version"] == MEDIA_VERSION:
            self.media = Media(read_table(self.folder / ITEMS), self.folder / PICTURES, Markers(**manifest["markers"]))

    def split(self, split: Split) -> Documents:
        count = self.manifest["train_documents"]
        rows = self.index[:count] if split == "train" else self.index[count:]
        return Documents(*(rows[name].to_numpy() for name in ("start", "size", "source")))

    def split_tokens(self, split: Split) -> np.ndarray | Text:
        """The split's documents end to end, without their images and clips."""
        start, stop = (0, self.train_tokens) if split == "train" else (self.train_tokens, len(self.tokens) - 1)
        return Text(self.tokens, start, stop, self.media) if self.media else self.tokens[start:stop]

    def documents(self, split: Split) -> Iterator[np.ndarray]:
        """The tokens of each document's text, without end-of-text."""
        starts, sizes, _ = self.split(split)
        for start, size in zip(starts, sizes, strict=True):
            yield self.tokens[start + 1 : start + size]
