"""Accounts for every document: dropped.parquet, cuts.parquet, and the totals and examples of report.json."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from k3train.data.arrays import bounds, by_value, distinct, owners
from k3train.data.prepare.catalog import CODE, KEPT, REASONS, Catalog
from k3train.data.prepare.shard import BAD_RECORD, EXCERPT
from k3train.data.vocabulary import Vocabulary

EXAMPLES = 5
WHO = {"id": pa.string(), "file": pa.string(), "line": pa.int64(), "source": pa.string(), "reason": pa.string()}
DROPPED = pa.schema({**WHO, "bytes": pa.int64(), "tokens": pa.int64(), "detail": pa.string(), "original": pa.string()})
CUTS = pa.schema({**WHO, "start": pa.int64(), "bytes": pa.int64(), "tokens": pa.int64(), "excerpt": pa.string()})


def account(catalog: Catalog, vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    """Tokens here are positions, without end-of-text. What came in is what was kept, dropped or cut."""
    kept, tokens = catalog.reason == KEPT, catalog.size - 1 + catalog.visual
    _write_dropped(catalog, folder / "dropped.parquet")
    cuts = _write_cuts(catalog, folder / "cuts.parquet")
    tokens_cut = sum(row["tokens"] for row in cuts.values())
    dropped = {
        REASONS[code]: {
            "documents": len(members),
            "bytes": int((catalog.bytes - catalog.cut)[members].sum()),
            "tokens": int(tokens[members].sum()),
            "examples": [_example(catalog, vocabulary, document) for document in members[:EXAMPLES]],
        }
        for code, members in by_value(catalog.reason)
        if code != KEPT
    }
    sources = {
        catalog.source_names[source]: {
            "documents_in": len(members),
            "documents_kept": int(kept[members].sum()),
            "tokens_kept": int(tokens[members] @ kept[members]),
            "tokens_by_length": _histogram(tokens[members[kept[members]]]),
        }
        for source, members in by_value(catalog.source)
    }
    return {
        "documents_in": len(kept),
        "documents_kept": int(kept.sum()),
        "documents_dropped": int((~kept).sum()),
        "bad_records": int((catalog.reason == CODE[BAD_RECORD]).sum()),
        "tokens_in": int(tokens.sum()) + tokens_cut,
        "tokens_kept": int(tokens[kept].sum()),
        "tokens_dropped": int(tokens[~kept].sum()),
        "tokens_cut": tokens_cut,
        "tokens_held_out": int((catalog.held - 1 + catalog.visual)[catalog.held > 0].sum()),
        "bytes_in": int(catalog.bytes.sum()),
        "bytes_kept": int((catalog.bytes - catalog.cut)[kept].sum()),
        "bytes_dropped": sum(row["bytes"] for row in dropped.values()),
        "bytes_cut": int(catalog.cut.sum()),
        "sources": sources,
        "dropped": dropped,
        "cuts": cuts,
        **({"media": _media(catalog)} if catalog.visual.any() else {}),
    }


def _media(catalog: Catalog) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for shard, span in catalog.spans():
        shelf = catalog.shards[shard].shelf
        items = shelf.items().select(["document", "size", "frames", "is_h264"])
        items = items.filter(catalog.reason[span][items["document"].to_numpy()] == KEPT)
        clips = int(np.count_nonzero(items["is_h264"].to_numpy() | (items["frames"].to_numpy() > 1)))
        tokens = int(items["size"].to_numpy().sum())
        totals.update(files_in=len(shelf.files()), images_kept=len(items) - clips, clips_kept=clips, tokens_kept=tokens)
    return dict(totals)


def summary(folder: Path) -> str:
    """A finished store's report in a few lines."""
    report = json.loads((folder / "report.json").read_text(encoding="utf-8"))
    lines = [
        f"Kept {report['documents_kept']:,} of {report['documents_in']:,} documents and {report['tokens_kept']:,} of "
        f"{report['tokens_in']:,} tokens ({report['tokens_held_out']:,} held out). See {folder / 'report.html'}"
    ]
    if media := report.get("media"):
        lines.append(f"  with {media['images_kept']:,} images and {media['clips_kept']:,} clips")
    for verb, reasons, unit in (("dropped", report["dropped"], "documents"), ("cut out", report["cuts"], "cuts")):
        lines += [
            f"  {verb} as {why}: {row[unit]:,}, such as {row['examples'][0]['id']}" for why, row in reasons.items()
        ]
    return "\n".join(lines)


def _histogram(sizes: np.ndarray) -> dict[str, int]:
    """Tokens in the documents of up to each power of two."""
    totals = np.bincount(np.frexp(np.maximum(sizes - 1, 1))[1], sizes)
    return {str(1 << power): int(total) for power, total in enumerate(totals) if total}


def _who(catalog: Catalog, shard: int, documents: np.ndarray) -> list[Any]:
    sources = pa.array(catalog.source_names).take(catalog.source[catalog.edges[shard] + documents])
    return [*catalog.names(shard, documents).columns, sources]


def _write_dropped(catalog: Catalog, path: Path) -> None:
    originals = distinct(catalog.original[catalog.original >= 0])
    by_shard = by_value(owners(catalog.edges, originals))
    ids = [catalog.names(shard, originals[members] - catalog.edges[shard])["id"] for shard, members in by_shard]
    original_ids = pa.chunked_array(ids, pa.large_string()).combine_chunks()
    with pq.ParquetWriter(path, DROPPED) as writer:
        for shard, span in catalog.spans():
            if len(local := np.flatnonzero(catalog.reason[span] != KEPT)):
                documents = span.start + local
                original = catalog.original[documents]
                columns = [
                    *_who(catalog, shard, local),
                    pa.array(REASONS).take(catalog.reason[documents]),
                    catalog.bytes[documents] - catalog.cut[documents],
                    catalog.size[documents] - 1 + catalog.visual[documents],
                    catalog.shards[shard].documents()["detail"].take(local),
                    original_ids.take(pa.array(originals.searchsorted(original), mask=original < 0)),
                ]
                writer.write(pa.table(columns, schema=DROPPED))


def _write_cuts(catalog: Catalog, path: Path) -> dict[str, dict[str, Any]]:
    totals: dict[str, dict[str, Any]] = {}
    with pq.ParquetWriter(path, CUTS) as writer:
        for shard, _ in catalog.spans():
            if len(cuts := catalog.shards[shard].cuts()):
                table = pa.table([*_who(catalog, shard, cuts["document"].to_numpy()), *cuts.columns[1:]], schema=CUTS)
                writer.write(table)
                for cut in table.to_pylist():
                    total = totals.setdefault(cut["reason"], {"cuts": 0, "bytes": 0, "tokens": 0, "examples": []})
                    for name in ("cuts", "bytes", "tokens"):
                        total[name] += cut.get(name, 1)
                    if len(total["examples"]) < EXAMPLES:
                        total["examples"].append({"id": cut["id"], "text": cut["excerpt"]})
    return totals


def _example(catalog: Catalog, vocabulary: Vocabulary, document: int) -> dict[str, str]:
    """The middle of a dropped document, or what is wrong with a bad record or its media."""
    shard = int(owners(catalog.edges, np.array(document)))
    local = document - catalog.edges[shard]
    who = catalog.names(shard, np.array([local])).to_pylist()[0]
    if detail := catalog.shards[shard].documents()["detail"][local].as_py():
        return {"id": f"{who['file']}:{who['line']}" if who["line"] else who["file"], "text": detail}
    start, stop = bounds(catalog.size[catalog.edges[shard] : document + 1])[-2:]
    stop = min(stop, (start + stop) // 2 + EXCERPT)
    text = vocabulary.decode(catalog.shards[shard].tokens(max(start, stop - EXCERPT), stop))
    return {"id": who["id"], "text": text[-EXCERPT:].decode(errors="ignore")}
