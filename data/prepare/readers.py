"""Reads the documents of one input file."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import File
from k3train.errors import UserError


def read(file: File, config: DataConfig) -> Iterator[tuple[str, str, str]]:
    """The id, source and text of each document."""
    try:
        for line, record in enumerate(_records(file, config), 1):
            if not isinstance(record, dict) or config.text_column not in record:
                raise UserError(f"{file.path}:{line} has no column {config.text_column!r}. Set data.text_column.")
            if text := record[config.text_column]:
                name = record.get(config.id_column, f"{file.name}:{line}")
                yield str(name), str(record.get(config.source_column, file.source)), text
    except (OSError, UnicodeError, json.JSONDecodeError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {file.path}: {error}") from None


def _records(file: File, config: DataConfig) -> Iterator[dict]:
    if file.format == "parquet":
        for batch in pq.ParquetFile(file.path).iter_batches(64):
            yield from batch.to_pylist()
    elif file.format == "jsonl":
        with Path(file.path).open(encoding=config.encoding) as lines:
            yield from (json.loads(line) for line in lines if line.strip())
    else:
        yield {config.text_column: Path(file.path).read_text(encoding=config.encoding)}
