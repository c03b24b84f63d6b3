"""Finds the input files and names their format and source."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from k3train.data.store import MANIFEST
from k3train.errors import UserError, require

FORMATS = {
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".npy": "npy",
}
RECORDS_OR_TEXT = {".json": "jsonl", ".tar": "tar", ".tgz": "tar"}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".jp2", ".ppm", ".pgm")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ogv", ".flv", ".wmv", ".m2ts")
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES + (".heic", ".heif", ".jxl")
"""The last are not decoded. They are here to be reported, and not passed over."""
UNREAD = {
    **dict.fromkeys(
        (".csv", ".tsv", ".xlsx", ".zip", ".xz"), "use Parquet, Arrow, JSONL, tar or text, or set format=text"
    ),
    ".bin": "put its Megatron .idx beside it, or name it .npy if it holds bare tokens",
}
"""What to do about a data set in one of these. Taken for text, it could be trained on as one meaningless document."""
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
DATASET_NOTES = re.compile(r"(README|LICEN[CS]E).*|[A-Z_]+\.md|(dataset_\w+|state)\.json|_SUCCESS")
LOCK = ".k3train-lock"
"""Marks a folder as a token store, finished or not."""


class File(NamedTuple):
    path: str
    name: str
    """The path below the folder that was given."""
    size: int
    modified: int | None
    format: str = "text"
    source: str = "text"

    @property
    def compression(self) -> str | None:
        suffix = posixpath.splitext(self.name)[1].lower()
        return "gzip" if (self.format, suffix) == ("tar", ".tgz") else COMPRESSIONS.get(suffix)

    @property
    def suffix(self) -> str:
        """The last but for that of its compression."""
        return posixpath.splitext(self.stem if self.compression else self.name)[1].lower()

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def is_note(self) -> bool:
        return self.format == "text" and bool(DATASET_NOTES.fullmatch(posixpath.basename(self.name)))


class Input(NamedTuple):
    filesystem: fs.FileSystem
    files: list[File]
    notes: Sequence[str] = ()
    """The names of files that describe a data set and are left out."""


def find_input(location: str, format: str) -> Input:
    """The files at a path, glob or URI, in the order of their names. Hidden files and token stores are left out."""
    try:
        filesystem, files = _list(location)
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise UserError(f"Cannot list the data path {location}: {error}") from None
    files, notes = _with_formats(filesystem, [file for file in files if file.size], format)
    require(files, f"The data path {location} is empty or matches nothing: give a file or a folder of documents.")
    data = [file for file in files if not file.is_note] or files
    if format == "auto" and all(file.format == "text" and file.suffix in UNREAD for file in data):
        raise UserError(f"{data[0].path} is in a format that is not read: {UNREAD[data[0].suffix]}.")
    return Input(filesystem, [file._replace(source=_source(file)) for file in files], notes)


def locate(location: str) -> tuple[fs.FileSystem, str]:
    if "://" in location:
        return fs.FileSystem.from_uri(location)
    return fs.LocalFileSystem(), os.path.abspath(Path(location).expanduser())  # noqa: PTH100


def _list(location: str) -> tuple[fs.FileSystem, list[File]]:
    filesystem, path = locate(location)
    found, root, pattern = filesystem.get_file_info(path), path.rstrip("/"), "**"
    if found.is_file:
        return filesystem, [File(path, found.base_name, found.size, found.mtime_ns)]
    if found.type == fs.FileType.NotFound:
        require(glob.has_magic(path), f"The data path {location} does not exist: give a file or a folder of documents.")
        root = re.split(r"/[^/]*[*?[]", path)[0]
        pattern = path[len(root) + 1 :]
    selector = fs.FileSelector(root or "/", allow_not_found=True, recursive="/" in pattern or "**" in pattern)
    listed = {info.path[len(root) + 1 :]: info for info in filesystem.get_file_info(selector)}
    require(
        MANIFEST in listed or LOCK not in listed, f"{location} is an unfinished token store: prepare.py resumes it."
    )
    require(LOCK not in listed, f"{location} is a token store and not documents: train on it with data.path=.")
    stores = tuple(name.removesuffix(LOCK) for name, info in listed.items() if info.base_name == LOCK)
    patterns = re.sub(r"(?<![^/])\*\*(?=[^/])", "**/*", pattern).split("/")  # **.txt is short for **/*.txt
    return filesystem, [
        File(info.path, name, info.size, info.mtime_ns)
        for name, info in sorted(listed.items())
        if info.is_file
        and "/." not in f"/{name}"
        and _matches(name.split("/"), patterns)
        and not name.startswith(stores)
    ]


def _matches(names: list[str], patterns: list[str]) -> bool:
    """Of a path and a glob, both split at slashes. Only `**` stands for folders."""
    if not names or not patterns:
        return not names and not patterns
    if patterns[0] == "**":
        return len(patterns) == 1 or _matches(names, patterns[1:]) or _matches(names[1:], patterns)
    return fnmatchcase(names[0], patterns[0]) and _matches(names[1:], patterns[1:])


def _with_formats(filesystem: fs.FileSystem, files: list[File], format: str) -> tuple[list[File], list[str]]:
    """The files to read, and the names of a data set's notes."""
    if format != "auto":
        return [file._replace(format=format) for file in files], []
    indexed = {file.path.removesuffix(".idx") for file in files if file.suffix == ".idx"}
    known = []
    for file in files:
        stem, suffix = file.path.rpartition(".")[0], file.suffix
        if suffix == ".bin" and (stem in indexed or filesystem.get_file_info(f"{stem}.idx").is_file):
            known.append(file._replace(format="megatron"))
        elif suffix != ".idx":
            known.append(file._replace(format=FORMATS.get(suffix, "text")))
    # A data set's notes are not documents, and its .json files hold records. In a folder of text, both are text.
    notes = {file for file in known if file.is_note}
    data = [file._replace(format=RECORDS_OR_TEXT.get(file.suffix, file.format)) for file in known if file not in notes]
    if with_media := _with_media(data):
        return with_media, sorted(file.name for file in notes)
    if 2 * sum(file.size for file in data if file.format != "text") > sum(file.size for file in data):
        return data, sorted(file.name for file in notes)
    return known, []


def _with_media(files: list[File]) -> list[File]:
    """Nothing, if images and videos are only a few among text files. Records name them, or else they are samples."""
    media = {file.stem for file in files if file.suffix in MEDIA_SUFFIXES}
    others = [file for file in files if file.stem not in media]
    if len(media) <= sum(file.format == "text" for file in others):
        return []
    if any(file.format != "text" for file in others):
        return [file._replace(format="named") if file.suffix in MEDIA_SUFFIXES else file for file in files]
    found = [file._replace(format="samples") if file.stem in media else file for file in files]
    return sorted(found, key=lambda file: (file.format, file.stem, file.name))


def _source(file: File) -> str:
    """The sub-folder, or else the name of a file of records without its shard number."""
    if file.format == "repositories":
        return "repositories"
    if "/" in file.name:
        return file.name.partition("/")[0]
    if file.format in ("text", "samples"):
        return file.format
    return re.sub(r"[-_]\d.*|\d{3}.*|\..*", "", file.name) or "text"


def repositories(files: list[File]) -> Iterator[list[File]]:
    """The files of each sub-folder. A file outside any is on its own."""
    return (list(members) for _, members in groupby(files, lambda file: file.name.partition("/")[0]))


def samples(files: list[File]) -> Iterator[list[File]]:
    """The files that share a name, such as an image and its caption."""
    return (list(members) for _, members in groupby(files, lambda file: file.stem))
