"""Finds the input files and names their format and source."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from k3train.errors import UserError

FORMATS = {".parquet": "parquet", ".jsonl": "jsonl", ".ndjson": "jsonl"}


class File(NamedTuple):
    path: str
    name: str
    source: str
    size: int
    modified: int

    @property
    def format(self) -> str:
        return FORMATS.get(Path(self.name.lower()).suffix, "text")


def _walk(root: Path, skip: tuple[str, ...] = ()) -> Iterator[Path]:
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skip)
        yield from (Path(folder, name) for name in sorted(names) if not name.startswith("."))


def _file(path: Path, root: Path, source: str) -> File:
    status = path.stat()
    return File(str(path), str(path.relative_to(root)), source, status.st_size, status.st_mtime_ns)


def find_files(location: str) -> list[File]:
    path = Path(location).expanduser().absolute()
    if not path.exists():
        raise UserError(f"The data path {location} does not exist. Give a file or a folder of documents.")
    root, paths = (path, list(_walk(path))) if path.is_dir() else (path.parent, [path])
    files = [_file(found, root, root.name) for found in paths if found.is_file()]
    if not any(file.size for file in files):
        raise UserError(f"The data path {location} is empty. Give a file or a folder of documents.")
    return files


def installed_python(size: int) -> list[File]:
    """About `size` bytes of the Python source on this machine: the standard library, torch, then other packages."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    skip = ("site-packages", "dist-packages", "test", "tests", "idle_test", "encodings")
    files: list[File] = []
    for root, source, also in [
        (library, "stdlib", ()),
        (packages / "torch", "torch", ()),
        (packages, "packages", ("torch",)),
    ]:
        for path in _walk(root, skip + also):
            if size > 0 and path.suffix == ".py" and path.is_file():
                files.append(_file(path, root, source))
                size -= files[-1].size
    return files
