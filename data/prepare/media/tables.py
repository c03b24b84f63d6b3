"""Media in JSONL, Parquet and Arrow files: which columns hold it, and the files that they name."""

import json
import posixpath
import re
import sys
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import MEDIA_SUFFIXES, File, locate
from k3train.data.prepare.media.attachments import MISSING, Loss, Record
from k3train.data.prepare.media.records import arrange, to_record, values_of
from k3train.data.prepare.media.stamps import Stamp, stamp

KEY_AND_STRING = re.compile(r'"(\w+)": ?\[?(?:null, ?)?"([^"]{1,300})')


def media_columns(file: File, config: DataConfig, schema: pa.Schema | None = None) -> list[str]:
    """Those of the settings, and those that Hugging Face's datasets use for media. With a schema, those that it has."""
    if not config.media.columns:
        return []
    columns = config.media.columns + ["file_name"] * posixpath.basename(file.path).startswith("metadata.")
    if schema is not None:
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        columns += [name for name, kind in features.items() if re.search("'_type': '(Image|Video)'", str(kind))]
        columns = [name for name in columns if name in schema.names]
    return [name for name in dict.fromkeys(columns) if name not in (config.text_column, config.id_column)]


def keys_like_media(lines: bytes) -> set[str]:
    """The keys that mostly hold images and videos in these lines of JSON, the last of which may be cut off."""
    votes: Counter[str] = Counter()
    for key, value in KEY_AND_STRING.findall(lines.decode(errors="ignore")):
        votes[key] += 1 if _is_like_media(value) else -1
    return set(+votes)


def _is_like_media(value: str | bytes) -> bool:
    if isinstance(value, bytes) or value.startswith(("data:image/", "data:video/")):
        return True
    return value.lower().endswith(MEDIA_SUFFIXES) and "://" not in value and not value.startswith("//")


def name_unread(columns: Iterable[str], config: DataConfig) -> None:
    """Says so, if there are any of these columns that look like media and will not be read."""
    if unread := ",".join(sorted(set(columns) - {config.text_column, config.id_column})):
        fix = f"That takes media.columns=[{unread}], and a model with a vision tower."
        _say(f"Not read as media in {config.path}: {unread}. {fix}")


@cache
def _say(notice: str) -> None:
    print(notice, file=sys.stderr)


class Rows:
    """Makes records of the rows or lines of one file."""

    def __init__(self, filesystem: fs.FileSystem, file: File, columns: list[str], config: DataConfig) -> None:
        self.filesystem, self.file, self.columns, self.config = filesystem, file, columns, config
        self.starts = [posixpath.dirname(file.path), file.path.removesuffix(file.name)]
        if config.media.root:
            self.filesystem, root = locate(config.media.root)
            self.starts.insert(0, root)
        self.root = posixpath.normpath(self.starts[0 if config.media.root else -1]).rstrip("/") + "/"

    def have_media(self, rows: list[dict[str, Any]]) -> list[bool]:
        """Text corpora keep addresses and other notes under the same keys as media.

        So a value that leads to no file is lost media only where most values near it look like media.
        """
        values = [values_of(row, self.columns) for row in rows]
        votes = [_is_like_media(value) or self._is_there(value) for some in values for value in some]
        if 2 * sum(votes) >= len(votes):
            return list(map(bool, values))
        _say(f"{self.config.path} has addresses or notes in place of media. Those records are read as text alone.")
        return [any(map(self._is_there, some)) for some in values]

    def record(self, fields: dict[str, Any], has_media: bool = True) -> Record | dict[str, Any]:
        stamps: list[Stamp] = []
        try:
            parts = arrange(fields, self.columns if has_media else [], self.config)
            record = to_record(fields, parts, self.file.source, partial(self._find, stamps), self.config)
        except ValueError as error:
            return {"source": self.file.source, "problem": str(error)}
        return record._replace(stamps=stamps)

    def _is_there(self, value: str | bytes) -> bool:
        if isinstance(value, bytes) or value.startswith("data:"):
            return True
        if "://" in value:
            return False
        with suppress(Loss), self._find([], value):
            return True
        return False

    def _find(self, stamps: list[Stamp], name: str) -> IO[bytes]:
        """A record may come from anyone, so it cannot draw just any picture on this machine into the store."""
        if "://" in name:
            raise Loss(MISSING, "an address is not fetched, so download it first")
        paths = [posixpath.normpath(posixpath.join(start, name.replace("\\", "/"))) for start in self.starts]
        if not (inside := [path for path in dict.fromkeys(paths) if path.startswith(self.root)]):
            raise Loss(MISSING, f"it lies outside {self.root}: set media.root to a folder that holds it")
        try:
            for path in inside:
                found = self.filesystem.get_file_info(path)
                stamps += [stamp(found)] * isinstance(self.filesystem, fs.LocalFileSystem)
                if found.is_file:
                    return self.filesystem.open_input_file(path)
        except (OSError, ValueError) as error:
            raise Loss(MISSING, str(error).encode(errors="replace").decode()[:300]) from None
        raise Loss(MISSING, f"there is no such file in {self.root} (media.root names another folder)")
