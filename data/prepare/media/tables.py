"""Media in JSONL, Parquet and Arrow files: which columns hold it, and the files that they name."""

import json
import posixpath
import re
import sys
from collections.abc import Iterable
from functools import partial
from typing import IO, Any

import pyarrow as pa
from pyarrow import fs

from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import MEDIA_SUFFIXES, File, locate
from k3train.data.prepare.media.attachments import MISSING, Loss, Record
from k3train.data.prepare.media.records import arrange, to_record

SUFFIX = "|".join(map(re.escape, MEDIA_SUFFIXES))
NAMES_MEDIA = re.compile(rf'"(\w+)": ?\[?(?:null, ?)?"(?:data:image/|[^"]{{1,300}}(?i:{SUFFIX})")'.encode())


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


def name_unread(file: File, columns: Iterable[str], config: DataConfig) -> None:
    """Says so, if any of these columns that look like media will not be read."""
    known = {*media_columns(file, config), config.text_column, config.id_column}
    if config.media.columns and (unread := ",".join(sorted(set(columns) - known))):
        print(f"Not read as media in {file.name}: {unread}. To read it, set media.columns=[{unread}]", file=sys.stderr)


def row_record(
    fields: dict[str, Any], columns: list[str], filesystem: fs.FileSystem, file: File, config: DataConfig
) -> Record | dict[str, Any]:
    try:
        find = partial(_find, filesystem, file, config.media.root)
        return to_record(fields, arrange(fields, columns, config), file.source, find, config)
    except ValueError as error:
        return {"source": file.source, "problem": str(error)}


def _find(filesystem: fs.FileSystem, file: File, root: str | None, name: str) -> IO[bytes]:
    """A record may come from anyone, so it cannot draw just any picture on this machine into the store."""
    if "://" in name:
        raise Loss(MISSING, "an address is not fetched, so download it first")
    starts = [posixpath.dirname(file.path), file.path.removesuffix(file.name)]
    if root:
        filesystem, root = locate(root)
        starts = [root, *starts]
    root = posixpath.normpath(root or starts[-1]).rstrip("/") + "/"
    paths = [posixpath.normpath(posixpath.join(start, name.replace("\\", "/"))) for start in starts]
    if not (inside := [path for path in paths if path.startswith(root)]):
        raise Loss(MISSING, f"it lies outside {root}: set media.root to a folder that holds it")
    try:
        for path in inside:
            if filesystem.get_file_info(path).is_file:
                return filesystem.open_input_file(path)
    except (OSError, ValueError) as error:
        raise Loss(MISSING, str(error).encode(errors="replace").decode()[:300]) from None
    raise Loss(MISSING, f"there is no such file in {root} (media.root names another folder)")
