"""Divides the input into parts, the workers' units of work. They never depend on the number of workers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from k3train.data.arrays import groups
from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import File, Input, repositories
from k3train.errors import UserError, require

SMALLEST_PART, LARGEST_PART = 16 << 20, 256 << 20
TEXT_FORMATS = ("text", "repositories")


class Part(NamedTuple):
    """Several text files, or one file of records, or a range of its bytes (JSONL) or row groups (Parquet)."""

    filesystem: fs.FileSystem
    files: list[File]
    size: int
    start: int = 0
    stop: int | None = None

    @property
    def format(self) -> str:
        return self.files[0].format

    @property
    def is_text(self) -> bool:
        return self.format in TEXT_FORMATS


@contextmanager
def reading(file: File) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        reason = str(error).strip().splitlines()[0].rstrip(".")
        raise UserError(f"Cannot read {file.path}: {reason}. Repair the file or take it out of the input.") from None


def require_text_column(file: File, columns: list[str], config: DataConfig) -> None:
    require(
        config.text_column in columns,
        f"{file.path} has no column {config.text_column!r}: set text_column to one of {', '.join(columns)}.",
    )


def divide(input: Input, config: DataConfig) -> list[Part]:
    limit = min(max(sum(file.size for file in input.files) // 256, SMALLEST_PART), LARGEST_PART)
    parts = []
    for format, alike in groupby(input.files, lambda file: file.format):
        files = list(alike)
        if format in TEXT_FORMATS:
            documents = [[file] for file in files] if format == "text" else list(repositories(files))
            sizes = np.array([sum(file.size for file in document) for document in documents])
            for group in groups(sizes, limit):
                members = [file for document in documents[group] for file in document]
                parts.append(Part(input.filesystem, members, int(sizes[group].sum())))
        else:
            for file in files:
                with reading(file):
                    parts += _divide_file(input.filesystem, file, limit, config)
    return parts


def _divide_file(filesystem: fs.FileSystem, file: File, limit: int, config: DataConfig) -> list[Part]:
    if file.format == "parquet":
        with pq.ParquetFile(filesystem.open_input_file(file.path)) as table:
            require_text_column(file, table.schema_arrow.names, config)
            sizes = np.array([table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups)])
        return [Part(filesystem, [file], int(sizes[g].sum()), g.start, g.stop) for g in groups(sizes, limit)]
    if file.format == "jsonl" and not file.compression and encoding_of(filesystem, file, config).startswith("utf-8"):
        starts = range(0, file.size, limit)
        return [Part(filesystem, [file], min(limit, file.size - start), start, start + limit) for start in starts]
    return [Part(filesystem, [file], file.size)]


def encoding_of(filesystem: fs.FileSystem, file: File, config: DataConfig) -> str:
    with filesystem.open_input_stream(file.path, file.compression) as stream:
        return config.encoding or json.detect_encoding(stream.read(4))
