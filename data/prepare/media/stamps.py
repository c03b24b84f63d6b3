"""Notices a change to the local files that records name, which the listing of the input may not cover."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from k3train.data.store import read_table, write_table

NAMED = "named.arrow"
STAMPS = pa.schema({"path": pa.large_string(), "size": pa.int64(), "modified": pa.int64()})
"""A file that was missing has no size and no time."""

Stamp = dict[str, str | int | None]


def stamp(file: fs.FileInfo) -> Stamp:
    return {"path": file.path, "size": file.size, "modified": file.mtime_ns if file.is_file else None}


def gather_stamps(shards: Iterable[Path], listed: list[str], folder: Path) -> None:
    """Keeps the shards' stamps with the store, but for those of the files that its key covers."""
    (folder / NAMED).unlink(missing_ok=True)
    if tables := [read_table(shard / NAMED) for shard in shards if (shard / NAMED).exists()]:
        named = pa.concat_tables(tables)
        named = named.filter(pc.invert(pc.is_in(named["path"], pa.array(listed, pa.large_string()))))
        if len(named):
            write_table(folder / NAMED, named)


def changes(folder: Path) -> str:
    """A digest of what has changed among the files that a store was made from. It is empty if nothing has."""
    digest, filesystem = hashlib.sha256(), fs.LocalFileSystem()
    for batch in read_table(folder / NAMED).to_batches(1 << 14) if (folder / NAMED).exists() else ():
        now = map(stamp, filesystem.get_file_info(batch["path"].to_pylist()))
        for before, after in zip(batch.to_pylist(), now, strict=True):
            digest.update(b"" if before == after else repr(after).encode())
    return "" if digest.digest() == hashlib.sha256().digest() else digest.hexdigest()
