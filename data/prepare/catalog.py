"""The few numbers per document that decisions over the whole corpus need. Names and tokens stay in the shards."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from k3train.data.arrays import bounds
from k3train.data.config import FILTERS, DataConfig
from k3train.data.prepare.media.attachments import LONGEST_CAPTION, LOSSES, STATIC
from k3train.data.prepare.parts import Part
from k3train.data.prepare.shard import BAD_RECORD, Shard
from k3train.errors import UserError, require

COPIES = ("duplicate", "near_duplicate", "perceptual_duplicate", "contains_held_out")
REASONS = ("", *FILTERS, "scorer", "empty", BAD_RECORD, *LOSSES, *COPIES)
CODE = {reason: code for code, reason in enumerate(REASONS)}
KEPT = 0
NOT_FILTERED = [CODE[reason] for reason in ("empty", *LOSSES)]
MINOR_FOLDER = 0.05
MOST_SOURCES = 256
"""A source column may hold anything, such as each page's address. The smallest sources beyond this become `other`."""


class Catalog:
    """Documents are numbered through all shards. Those of the first `given` shards are the user's held-out set."""

    def __init__(self, parts: list[Part], shards: list[Shard], given: int) -> None:
        self.parts, self.shards = parts, shards
        self.source_names = _source_names(shards)
        columns: list[list[np.ndarray]] = []
        self.lines_before, lines = [], 0
        for part, shard in zip(parts, shards, strict=True):
            table, cuts = shard.documents(), shard.cuts()
            source = pc.index_in(table["source"], pa.array(self.source_names, pa.string()))
            reason = pc.index_in(table["reason"], pa.array(REASONS)).fill_null(KEPT).cast(pa.uint8())
            cut = np.bincount(cuts["document"].to_numpy(), cuts["bytes"].to_numpy(), len(table)).astype(np.int64)
            numbers = [table["size"], table["bytes"], table["digest"], reason, source.fill_null(MOST_SOURCES - 1)]
            columns.append([*(column.to_numpy().copy() for column in numbers), cut])
            self.lines_before.append(lines := lines if part.start else 0)
            lines += shard.lines()
        self.edges = bounds(np.array([len(column[0]) for column in columns]))
        self.size, self.bytes, self.digest, self.reason, self.source, self.cut = map(
            np.concatenate, zip(*columns, strict=True)
        )
        self.given = int(self.edges[given])
        self.original = np.full(len(self.size), -1)
        """The document that each dropped one copies or contains."""
        self.held = np.zeros_like(self.size)
        """Positions held out from the end of each document."""
        self.family: np.ndarray | None = None
        """For a caption, the first document with the same pictures. For any other document, itself."""
        self.visual = np.zeros(len(self.size), np.int64)
        """The positions that each document's images and clips will add to its `size`."""
        for i, span in self.spans():
            items = shards[i].shelf.items()
            np.add.at(self.visual[span], items["document"].to_numpy(), items["size"].to_numpy())

    def captions(self) -> np.ndarray:
        """Which documents have media and little text."""
        return (self.visual > 0) & (self.bytes <= LONGEST_CAPTION)

    def spans(self) -> Iterator[tuple[int, slice]]:
        """Each shard's index, and its documents."""
        return ((i, slice(self.edges[i], self.edges[i + 1])) for i in range(len(self.shards)))

    def drop(self, documents: np.ndarray, originals: np.ndarray, reason: str) -> None:
        self.reason[documents], self.original[documents] = CODE[reason], originals

    def has_training_text(self) -> bool:
        return bool((self.reason[self.given :] == KEPT).any())

    def names(self, shard: int, documents: np.ndarray) -> pa.Table:
        """The id, file and line of some documents of a shard. A document with no id is named by file and line."""
        part, rows = self.parts[shard], self.shards[shard].documents().select(["id", "line"]).take(documents)
        if part.is_text:
            return pa.table({"id": rows["id"], "file": rows["id"], "line": pa.nulls(len(rows), pa.int64())})
        file = pa.repeat(pa.scalar(part.files[0].name, pa.large_string()), len(rows))
        lines = pc.add(rows["line"], self.lines_before[shard])
        place = pc.binary_join_element_wise(file, lines.cast(pa.large_string()), pa.scalar(":", pa.large_string()))
        return pa.table({"id": pc.coalesce(rows["id"], place), "file": file, "line": lines})

    def check_records(self, config: DataConfig) -> None:
        """Stops if most of a file's records, or most text files, could not be read."""
        seen: Counter[str] = Counter()
        bad: Counter[str] = Counter()
        first: dict[str, tuple[int, np.ndarray]] = {}
        for shard, span in self.spans():
            part = self.parts[shard]
            name = str(config.path) if part.is_text else part.files[0].path
            found = np.flatnonzero(self.reason[span] == CODE[BAD_RECORD])
            seen[name] += len(part.files) if part.format == "repositories" else span.stop - span.start
            bad[name] += len(found)
            if len(found):
                first.setdefault(name, (shard, found[:1]))
        for name, (shard, document) in first.items():
            if bad[name] > config.max_removed * seen[name]:
                where = self.names(shard, document).to_pylist()[0]
                detail = self.shards[shard].documents()["detail"][document[0]]
                raise UserError(
                    f"{bad[name]} of {seen[name]} records in {name} cannot be read. The first is "
                    f"{where['file']}{':' + str(where['line']) if where['line'] else ''}: {detail}."
                )

    def check_media(self, config: DataConfig) -> None:
        """Stops if most of a source's images and videos are lost."""
        seen: Counter[int] = Counter()
        lost: dict[int, list[tuple[int, dict]]] = defaultdict(list)
        for shard, span in self.spans():
            files = self.shards[shard].shelf.files()
            seen.update(self.source[span][files["document"].to_numpy()].tolist())
            for row in files.filter(files["reason"].is_valid()).to_pylist():
                lost[int(self.source[span][row["document"]])].append((shard, row))
        for source, rows in lost.items():
            if len(rows) > config.max_removed * seen[source]:
                for shard in {shard for shard, _ in rows}:  # to be read again, once the files are mended
                    shutil.rmtree(self.shards[shard].folder)
                reason = Counter(row["reason"] for _, row in rows).most_common(1)[0][0]
                detail = next(row["detail"] for _, row in rows if row["reason"] == reason)
                fix = "media.filters=[] to keep them" if reason == STATIC else "media.columns=[] to read the text alone"
                raise UserError(
                    f"{len(rows)} of {seen[source]} images and videos of source {self.source_names[source]!r} are "
                    f"lost, mostly as {reason!r}. The first is {detail}. Mend that, or set {fix}, or "
                    "max_removed=1 to accept the loss."
                )

    def check_losses(self, config: DataConfig) -> None:
        """Stops if filters remove most of a source."""
        count = len(self.source_names)
        total = np.bincount(self.source, self.bytes, count)
        lost = np.where(self.reason == KEPT, self.cut, self.bytes * ~np.isin(self.reason, NOT_FILTERED))
        by_source = np.bincount(self.source, lost, count)
        if all(part.is_text for part in self.parts):  # any sub-folder is a source, such as a project's logs/
            by_source[total < MINOR_FOLDER * total.sum()] = 0
        for source in np.flatnonzero(by_source > config.max_removed * total):
            mine = self.source == source
            reason = REASONS[np.argmax(np.bincount(self.reason[mine], lost[mine]))] or "cuts"
            fix = {"scorer": "Lower min_score", "cuts": "Set filters=[]"}.get(
                reason, f"Set filters=[{','.join(name for name in config.filters if name != reason)}]"
            )
            raise UserError(
                f"Filters remove {by_source[source] / total[source]:.0%} of source {self.source_names[source]!r} in "
                f"{config.path}, mostly as {reason!r}. {fix} to keep it, or max_removed=1 to accept the loss."
            )
        require(self.has_training_text(), f"The data path {config.path} holds no text to train on.")


def _source_names(shards: list[Shard]) -> list[str]:
    sizes: Counter[str] = Counter()
    for shard in shards:
        totals = shard.documents().group_by("source", use_threads=False).aggregate([("bytes", "sum")])
        totals = totals.sort_by([("bytes_sum", "descending"), ("source", "ascending")])[: 4 * MOST_SOURCES]
        sizes.update(dict(zip(totals["source"].to_pylist(), totals["bytes_sum"].to_pylist(), strict=True)))
    if len(sizes) < MOST_SOURCES:
        return sorted(sizes)
    del sizes["other"]
    return [*sorted(name for name, _ in sizes.most_common(MOST_SOURCES - 1)), "other"]
