"""A worker's job: read, filter and tokenise one part into a shard, a folder that appears whole or not at all.

A shard keeps dropped documents too. What is dropped is settled once all shards are there.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from k3train.data.arrays import bounds, flatten, groups
from k3train.data.config import DataConfig
from k3train.data.prepare.filters import Cut, filter_batch
from k3train.data.prepare.imported import TOKEN_FORMATS, read_tokens
from k3train.data.prepare.media.attachments import LONGEST_CAPTION, Record
from k3train.data.prepare.media.documents import Illustrated, illustrate, tokenise
from k3train.data.prepare.media.shelf import Shelf, ShelfWriter
from k3train.data.prepare.parts import Part
from k3train.data.prepare.readers import BLANK, read
from k3train.data.prepare.shingles import BINS, WINDOW, signatures
from k3train.data.prepare.tokenizer import Tokenizer
from k3train.data.store import read_table, write_table

BAD_RECORD = "bad_record"
RECEIPT = "receipt.json"
DOCUMENTS = pa.schema(
    {
        "id": pa.large_string(),
        "source": pa.string(),
        "line": pa.int64(),  # the line or row, counted from the start of the part
        "reason": pa.string(),
        "detail": pa.string(),
        "bytes": pa.int64(),  # before cuts
        "size": pa.int64(),  # positions: end-of-text and the tokens
        "digest": pa.uint64(),
    }
)
CUTS = pa.schema(
    {
        "document": pa.int64(),
        "reason": pa.string(),
        "start": pa.int64(),
        "bytes": pa.int64(),
        "tokens": pa.int64(),
        "excerpt": pa.string(),
    }
)
EXCERPT = 200


def mapped(path: Path, dtype: type[np.generic]) -> np.ndarray:
    """Many tasks each want a little of every shard, and `np.load` takes four times as long to map a file."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), dtype)


class Shard:
    def __init__(self, folder: Path, dtype: np.dtype) -> None:
        self.folder, self.dtype, self.shelf = folder, dtype, Shelf(folder)

    def documents(self) -> pa.Table:
        return read_table(self.folder / "documents.arrow")

    def cuts(self) -> pa.Table:
        return read_table(self.folder / "cuts.arrow")

    def lines(self) -> int:
        return int(json.loads((self.folder / RECEIPT).read_bytes())["lines"])

    def is_whole(self) -> bool:
        """Shards are not flushed to disk, so a machine that lost power may have cut their files short."""
        try:
            sizes = json.loads((self.folder / RECEIPT).read_bytes())["sizes"]
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (FileNotFoundError, ValueError):
            return False

    def starts(self) -> np.ndarray:
        """Where each document's end-of-text token is, and then the end of the last."""
        return bounds(self.documents()["size"].to_numpy())

    def tokens(self, start: int, stop: int) -> np.ndarray:
        return np.fromfile(self.folder / "tokens", self.dtype, stop - start, offset=start * self.dtype.itemsize)

    def read(self, starts: np.ndarray, stops: np.ndarray) -> Iterator[np.ndarray]:
        """The tokens of many ranges, in chunks of bounded size."""
        with (self.folder / "tokens").open("rb") as file:
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                file.seek(start * self.dtype.itemsize)
                for low in range(start, stop, WINDOW):
                    yield np.frombuffer(file.read(min(WINDOW, stop - low) * self.dtype.itemsize), self.dtype)

    def signatures(self, documents: np.ndarray | int) -> np.ndarray:
        """[documents, 128]."""
        return mapped(self.folder / "signatures", np.uint8).reshape(-1, BINS).take(documents, axis=0)


def write_shard(part: Part, folder: Path, tokenizer: Tokenizer, config: DataConfig) -> None:
    partial = Path(tempfile.mkdtemp(prefix="partial-", dir=folder.parent))
    with ExitStack() as files:
        writer = _Writer(partial, tokenizer, files)
        if part.format in TOKEN_FORMATS:
            for tokens, counts in read_tokens(part.files[0], tokenizer.vocabulary, config):
                writer.add_tokens(tokens, counts, part.files[0].source)
        else:
            for records in read(part, config):
                if isinstance(records, Record):
                    writer.add_with_media(records, config)
                else:
                    writer.add_records(records, config)
            writer.flush()
    write_table(partial / "cuts.arrow", pa.Table.from_pylist(writer.cuts, CUTS))
    sizes = {file.name: file.stat().st_size for file in partial.iterdir()}
    (partial / RECEIPT).write_text(json.dumps({"lines": writer.lines, "sizes": sizes}))
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


class _Writer:
    def __init__(self, folder: Path, tokenizer: Tokenizer, files: ExitStack) -> None:
        self.tokenizer, self.vocabulary = tokenizer, tokenizer.vocabulary
        self.tokens = files.enter_context((folder / "tokens").open("wb"))
        self.signatures = files.enter_context((folder / "signatures").open("wb"))
        self.table = files.enter_context(pa.ipc.new_file(str(folder / "documents.arrow"), DOCUMENTS))
        self.cuts: list[dict] = []
        self.lines = self.documents = 0
        self._folder, self._files = folder, files
        self._waiting: list[Illustrated] = []

    @cached_property
    def shelf(self) -> ShelfWriter:
        return ShelfWriter(self._folder, self.tokenizer, self._files)

    def add_with_media(self, record: Record, config: DataConfig) -> None:
        """The media are read now, while their file is open. The text waits to be tokenised with others."""
        self._waiting.append(illustrate(record, self.documents + len(self._waiting), self.shelf, config))
        if len(self._waiting) * max(len(record.text), LONGEST_CAPTION) >= WINDOW:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if not waiting:
            return
        tokens, counts, items = tokenise(waiting, self.tokenizer)
        self.shelf.keep(items)
        for number, document in enumerate(waiting):
            self.cuts += (self._cut_record(cut._replace(document=number)) for cut in document.cuts)
            self.cuts += ({"document": self.documents + number, **loss} for loss in document.losses)
        ids, sources, reasons, details, sizes, digests = zip(*(document.labels for document in waiting), strict=True)
        columns = [ids, sources, self._next_lines(len(waiting)), reasons, details, sizes]
        self._write_rows(
            [*columns, self._write_many(tokens, counts), digests], np.stack([x.signature for x in waiting])
        )

    def add_records(self, records: pa.Table, config: DataConfig) -> None:
        self.flush()
        records = records.append_column("line", [self._next_lines(len(records))])
        if records["problem"].null_count < len(records):
            records = records.filter(pc.not_equal(records["problem"].fill_null(""), BLANK))
        for group in groups(pc.binary_length(records["text"]).fill_null(0).to_numpy() + 32, WINDOW):
            batch = records[group]
            column = batch["text"].fill_null(b"") if batch["text"].null_count else batch["text"]
            texts = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            kept, reasons, cuts, signed = filter_batch(texts, config)
            self.cuts += map(self._cut_record, cuts)
            reason = pc.if_else(batch["problem"].is_valid(), BAD_RECORD, pa.array(reasons, pa.string()))
            data, edges = flatten(kept)
            if len(kept) == 1:
                sizes = self._write_one(self.tokenizer.encode_long(data))
            else:
                sizes = self._write_many(*self.tokenizer.encode(kept))
            labels = [batch["id"], batch["source"], batch["line"], reason, batch["problem"], pc.binary_length(texts)]
            self._finish(labels, sizes, data, edges, signed)

    def add_tokens(self, tokens: np.ndarray, counts: np.ndarray, source: str) -> None:
        """Imported tokens pass no filter. They are decoded only to be compared with other documents."""
        if len(counts) == 1:
            sizes = self._write_one(tokens[start : start + WINDOW] for start in range(0, len(tokens), WINDOW))
            text = self.vocabulary.decode(tokens)
            data, edges = np.frombuffer(text, np.uint8), np.array([0, len(text)])
        else:
            sizes = self._write_many(tokens, counts)
            data, edges = self.vocabulary.texts(tokens, counts)
        nothing = pa.nulls(len(counts))
        labels = [nothing, pa.repeat(source, len(counts)), self._next_lines(len(counts)), nothing, nothing]
        self._finish([*labels, np.diff(edges)], sizes, data, edges, signatures(data, edges))

    def _next_lines(self, count: int) -> np.ndarray:
        self.lines += count
        return np.arange(self.lines - count, self.lines) + 1

    def _write_many(self, tokens: np.ndarray, counts: np.ndarray) -> np.ndarray:
        tokens = tokens.astype(self.vocabulary.dtype, copy=False)
        self.tokens.write(np.insert(tokens, bounds(counts)[:-1], self.vocabulary.end_of_text).data)
        return counts + 1

    def _write_one(self, pieces: Iterable[np.ndarray]) -> np.ndarray:
        written = self.tokens.write(np.array([self.vocabulary.end_of_text], self.vocabulary.dtype).data)
        written += sum(self.tokens.write(piece.astype(self.vocabulary.dtype).data) for piece in pieces)
        return np.array([written // self.vocabulary.dtype.itemsize])

    def _finish(self, labels: list, sizes: np.ndarray, data: np.ndarray, edges: np.ndarray, signed: np.ndarray) -> None:
        view, points = data.data, edges.tolist()
        digests = [xxhash.xxh3_64_intdigest(view[start:stop]) for start, stop in pairwise(points)]
        self._write_rows([*labels, sizes, np.array(digests, np.uint64)], signed)

    def _write_rows(self, columns: list, signed: np.ndarray) -> None:
        self.table.write(pa.table(columns, schema=DOCUMENTS))
        self.signatures.write(signed.data)
        self.documents += len(signed)

    def _cut_record(self, cut: Cut) -> dict:
        return {
            "document": self.documents + cut.document,
            "reason": cut.reason,
            "start": cut.start,
            "bytes": len(cut.text),
            "tokens": sum(map(len, self.tokenizer.encode_long(cut.text))),
            "excerpt": cut.text[:EXCERPT].tobytes().decode(errors="ignore"),
        }
