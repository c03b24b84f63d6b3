"""Reads a part's records as Arrow tables of a few megabytes: one row for each line, table row or text file.

Documents with images or video come between the tables, one `Record` at a time.
"""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet as pq

from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import File, repositories
from k3train.data.prepare.media.attachments import Record
from k3train.data.prepare.media.records import OTHER_TEXT_COLUMNS, is_laid_out
from k3train.data.prepare.media.rendered import render
from k3train.data.prepare.media.samples import read_folder, read_tar
from k3train.data.prepare.media.tables import Rows, media_columns
from k3train.data.prepare.parts import Part, encoding_of, reading, table_media
from k3train.errors import UserError, require

BLOCK = 4 << 20
RECORDS = pa.schema({"id": pa.large_string(), "source": pa.string(), "text": pa.large_binary(), "problem": pa.string()})
"""A record that cannot be read has a `problem` and no text."""
BLANK = "blank line"


def read(part: Part, config: DataConfig) -> Iterator[pa.Table | Record]:
    with reading(part.files[0]):
        if part.format in ("tar", "samples"):
            yield from _gathered((read_tar if part.format == "tar" else read_folder)(part, config))
        else:
            yield from {"parquet": _parquet, "arrow": _arrow, "jsonl": _jsonl}.get(part.format, _texts)(part, config)


def _gathered(records: Iterable[dict[str, Any] | Record]) -> Iterator[pa.Table | Record]:
    """Makes tables of the records that have no media."""
    block: list[dict[str, Any]] = []
    size = 0
    for record in records:
        if isinstance(record, Record) and not record.media:
            record = record._asdict()
        if isinstance(record, dict):
            block.append(record)
            size += len(record.get("text", b"")) + 256
        if block and (size >= BLOCK or isinstance(record, Record)):
            yield pa.Table.from_pylist(block, RECORDS)
            block, size = [], 0
        if isinstance(record, Record):
            yield record
    yield pa.Table.from_pylist(block, RECORDS)


def _parquet(part: Part, config: DataConfig) -> Iterator[pa.Table | Record]:
    file = pq.ParquetFile(part.filesystem.open_input_file(part.files[0].path), buffer_size=BLOCK, pre_buffer=False)
    media = table_media(part.files[0], file.schema_arrow, config)
    wanted = {config.text_column, config.id_column, config.source_column, *media, *OTHER_TEXT_COLUMNS * bool(media)}
    columns = list(wanted & set(file.schema_arrow.names))
    for index in range(part.start, part.stop or 0):
        group = file.metadata.row_group(index)
        rows = min(BLOCK * group.num_rows // max(group.total_byte_size, 1) + 1, 4096)
        for batch in file.iter_batches(rows, [index], columns, use_threads=False):
            yield from _from_batch(batch, media, part, config)


def _arrow(part: Part, config: DataConfig) -> Iterator[pa.Table | Record]:
    with part.filesystem.open_input_file(part.files[0].path) as stream:
        if stream.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(stream)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:  # the stream format, in which Hugging Face's datasets are saved
            stream.seek(0)
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            yield from _from_batch(batch, table_media(part.files[0], batch.schema, config), part, config)


def _from_batch(batch: pa.RecordBatch, media: list[str], part: Part, config: DataConfig) -> Iterable[pa.Table | Record]:
    if not media:
        return [_from_columns(batch, part.files[0], config)]
    reader, has_media = Rows(part.filesystem, part.files[0], media, config), [True] * len(batch)
    if config.text_column in batch.schema.names and not pa.types.is_nested(batch[config.text_column].type):
        has_media = reader.have_media(batch.select(media).to_pylist())
        if not any(has_media):
            return [_from_columns(batch, part.files[0], config)]
    return _gathered(map(reader.record, batch.to_pylist(), has_media))


def _from_columns(table: pa.Table | pa.RecordBatch, file: File, config: DataConfig) -> pa.Table:
    def column(name: str, kind: pa.DataType) -> pa.Array:
        try:
            return table[name].cast(kind) if name in table.schema.names else pa.nulls(len(table), kind)
        except pa.ArrowException:
            fix = "set id_column or source_column to another name"
            raise UserError(f"Column {name!r} of {file.path} holds {table[name].type}, not names: {fix}.") from None

    kind = table[config.text_column].type
    require(
        any(word in str(getattr(kind, "value_type", kind)) for word in ("string", "binary", "null"))
        and not pa.types.is_nested(kind),
        f"Column {config.text_column!r} of {file.path} holds {kind}: set text_column to a column of text.",
    )
    texts = column(config.text_column, pa.large_binary())
    problems = pc.if_else(texts.is_null(), "no text", None)
    try:
        texts.cast(pa.large_string())
    except pa.ArrowInvalid:
        records = [_checked(text) for text in texts.to_pylist()]
        texts, problems = ([record.get(name) for record in records] for name in ("text", "problem"))
    sources = column(config.source_column, pa.string()).fill_null(file.source)
    return pa.table([column(config.id_column, pa.large_string()), sources, texts, problems], schema=RECORDS)


def _checked(text: bytes | None) -> dict[str, Any]:
    try:
        return {"problem": "no text"} if text is None else {"text": text.decode().encode()}
    except UnicodeError as error:
        return {"problem": _not_text(error)}


def _not_text(error: UnicodeError) -> str:
    return f"{error} (if it is text, set encoding=, for example to cp1252)"


def _jsonl(part: Part, config: DataConfig) -> Iterator[pa.Table | Record]:
    """Arrow parses each block of lines. A block that it cannot take whole is parsed again line by line."""
    file = part.files[0]
    media = media_columns(file, config)
    strings = dict.fromkeys([config.text_column, config.id_column, config.source_column], pa.large_string())
    schema = pa.schema(dict.fromkeys(media, pa.null()) | strings)  # so a block that names any media is not taken
    options = pa.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    is_first = not part.start
    for block in _blocks(part, config):
        table = None
        with suppress(pa.ArrowInvalid):
            whole = pa.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
            table = pa.json.read_json(pa.BufferReader(block), whole, options)
        lines = block.count(b"\n") + (not block.endswith(b"\n"))
        if table is not None and len(table) == lines and not table[config.text_column].null_count:
            del block
            yield _from_columns(table, file, config)
        else:
            reader, rows = Rows(part.filesystem, file, media, config), list(map(_json_object, block.splitlines()))
            objects = [row if isinstance(row, dict) else {} for row in rows]
            records = [
                reader.record(keys) if found or is_laid_out(keys, media, config) else _text_record(row, file, config)
                for row, keys, found in zip(rows, objects, reader.have_media(objects), strict=True)
            ]
            del rows, objects
            problems = [record.get("problem") if isinstance(record, dict) else None for record in records]
            if is_first and all(problems):  # say so now, not terabytes later
                for line, problem in enumerate(problems, 1):
                    require(problem == BLANK, f"No text is found in {file.path}:{line}: {problem}. Or set format=text.")
            yield from _gathered(records)
        is_first = False


def _blocks(part: Part, config: DataConfig) -> Iterator[bytes]:
    """Whole lines, in UTF-8. A line belongs to the part in which it starts."""
    file, left = part.files[0], float("inf")
    if part.stop is None:
        raw = part.filesystem.open_input_stream(file.path, file.compression)
        if not (encoding := encoding_of(part.filesystem, file, config)).startswith("utf-8"):
            raw = pa.transcoding_input_stream(raw, encoding, "utf-8")
    else:
        raw = part.filesystem.open_input_file(file.path)
        raw.seek(max(part.start - 1, 0))
        left = part.stop - part.start
    with io.BufferedReader(raw, 1 << 16) as stream:
        if part.start:
            left -= len(stream.readline()) - 1
        while left > 0 and (block := [stream.read(int(min(BLOCK, left)))])[0]:
            block[0] += b"" if block[0].endswith(b"\n") else stream.readline()
            left -= len(block[0])
            yield block.pop()  # keeps no reference to what may be one huge line


def _json_object(line: bytes) -> dict[str, Any] | str:
    """A line's keys, or else its problem."""
    try:
        if not (decoded := line.decode("utf-8-sig").strip()):
            return BLANK
        record = json.loads(decoded, strict=False)
        return record if isinstance(record, dict) else "not a JSON object (JSONL has one object on each line)"
    except UnicodeError as error:
        return _not_text(error)
    except (ValueError, RecursionError) as error:
        reason = str(error).partition(": line ")[0].removesuffix(" starting at")
        return f"not JSON: {reason} (JSONL has one object on each line)"


def _text_record(row: dict[str, Any] | str, file: File, config: DataConfig) -> dict[str, Any]:
    if isinstance(row, str):
        return {"source": file.source, "problem": row}
    name, source, text = (row.get(key) for key in (config.id_column, config.source_column, config.text_column))
    source = file.source if source is None else source
    try:
        labels = {"id": None if name is None else str(name).encode(), "source": str(source).encode()}
        if isinstance(text, str):
            return {**labels, "text": text.encode()}
        return {**labels, "problem": f"no text under {config.text_column!r} (text_column may be any of {list(row)})"}
    except UnicodeError as error:
        return {"source": file.source, "problem": _not_text(error)}


def _texts(part: Part, config: DataConfig) -> Iterator[pa.Table | Record]:
    records: Iterable[dict[str, Any]] = (_text_file(part, file, config) for file in part.files)
    if part.format == "repositories":
        records = (record for files in repositories(part.files) for record in _repository(part, files, config))
    if config.media.rendered:
        files = (file for file in records if "text" in file)
        return (document for file in files for document in render(file["id"], file["source"], file["text"]))
    return _gathered(records)


def _text_file(part: Part, file: File, config: DataConfig) -> dict[str, Any]:
    """Read as Python reads text: without the byte-order mark, and with every line ending as a line feed."""
    record: dict[str, Any] = {"id": file.name, "source": file.source}
    with reading(file), io.BufferedReader(part.filesystem.open_input_stream(file.path, file.compression)) as stream:
        text = io.TextIOWrapper(stream, config.encoding or json.detect_encoding(stream.peek(4)[:4]))
        try:
            return record | {"text": b"".join(chunk.encode() for chunk in iter(lambda: text.read(BLOCK), ""))}
        except UnicodeError as error:
            return record | {"problem": _not_text(error)}


def _repository(part: Part, files: list[File], config: DataConfig) -> Iterator[dict[str, Any]]:
    """One document of a folder's text files, each under a line with its path, and a record for each other file."""
    texts = []
    for record in (_text_file(part, file, config) for file in files):
        if "text" in record:
            texts += [f"# ==== {record['id']} ====\n".encode(), record["text"].removesuffix(b"\n"), b"\n"]
        else:
            yield record
    if texts:
        yield {"id": files[0].name.partition("/")[0], "source": files[0].source, "text": b"".join(texts)}
