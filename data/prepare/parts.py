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
from k3train.data.prepare.inputs import File, Input, repositories, samples
from k3train.data.prepare.media.records import OTHER_TEXT_COLUMNS
from k3train.data.prepare.media.tables import keys_like_media, media_columns, name_unread
from k3train.errors import UserError, require

SMALLEST_PART, LARGEST_PART = 16 << 20, 256 << 20
TEXT_FORMATS = ("text", "repositories", "samples")
MEDIA_WORK = 8 << 20
"""A part that names images or videos is at least as much work as this much text."""
SNIFFED, IMAGES_PER_PART = 1 << 16, 128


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


def table_media(file: File, schema: pa.Schema, config: DataConfig) -> list[str]:
    """A table's columns of media. It must have one of text."""
    media = media_columns(file, config, schema)
    require(
        {config.text_column, *(OTHER_TEXT_COLUMNS if media else ())} & set(schema.names),
        f"{file.path} has no column {config.text_column!r}: set text_column to one of {', '.join(schema.names)}.",
    )
    return media


def divide(input: Input, config: DataConfig) -> list[Part]:
    limit = min(max(sum(file.size for file in input.files) // 256, SMALLEST_PART), LARGEST_PART)
    limit = limit // 32 if config.media.rendered else limit
    parts = []
    for format, alike in groupby((file for file in input.files if file.format != "named"), lambda file: file.format):
        files = list(alike)
        if format in TEXT_FORMATS:
            gather = {"repositories": repositories, "samples": samples}.get(format)
            documents = list(gather(files)) if gather else [[file] for file in files]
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
    least = MEDIA_WORK * (file.format == "tar")
    if file.format == "parquet":
        with pq.ParquetFile(filesystem.open_input_file(file.path)) as table:
            schema = table.schema_arrow
            if media := table_media(file, schema, config):
                limit, least = min(limit, max(file.size // 256, 1 << 14)), MEDIA_WORK
            name_unread({field.name for field in schema if "binary" in str(field.type)} - set(media), config)
            sizes = np.array([table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups)])
        return [
            Part(filesystem, [file], max(int(sizes[g].sum()), least), g.start, g.stop) for g in groups(sizes, limit)
        ]
    if file.format == "jsonl":
        with filesystem.open_input_stream(file.path, file.compression) as stream:
            head = stream.read(SNIFFED)
        keys = keys_like_media(head)
        name_unread(keys - set(columns := media_columns(file, config)), config)
        if keys := keys & set(columns):  # a line is then an image's work, or a video's
            fewest = len(head) // (head.count(b"\n") + 1) * (1 if "video" in str(keys) else IMAGES_PER_PART)
            limit, least = min(limit, max(file.size // 256, fewest + 1)), MEDIA_WORK
        if not file.compression and encoding_of(filesystem, file, config).startswith("utf-8"):
            starts = range(0, file.size, limit)
            return [Part(filesystem, [file], max(min(limit, file.size - at), least), at, at + limit) for at in starts]
    return [Part(filesystem, [file], max(file.size, least))]


def encoding_of(filesystem: fs.FileSystem, file: File, config: DataConfig) -> str:
    with filesystem.open_input_stream(file.path, file.compression) as stream:
        return config.encoding or json.detect_encoding(stream.read(4))
