"""Copies what is kept from the shards into the store's files: the training split, and then the held-out one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from k3train.data import store
from k3train.data.arrays import bounds, flatten, stretches
from k3train.data.prepare.catalog import KEPT, Catalog
from k3train.data.prepare.shard import Shard
from k3train.data.vocabulary import Vocabulary


def assemble(catalog: Catalog, vocabulary: Vocabulary, folder: Path) -> dict[str, Any]:
    """Returns the manifest. Its fingerprint covers the tokens, boundaries, sources, split and vocabulary."""
    # A document that gives an excerpt becomes two, and each needs an end-of-text token.
    trained = np.where(
        (catalog.reason == KEPT) & (catalog.held < catalog.size), catalog.size - (catalog.held - 1).clip(0), 0
    )
    held = np.where(catalog.reason == KEPT, catalog.held, 0)
    end_of_text = np.array([vocabulary.end_of_text], vocabulary.dtype)
    fingerprint, position = xxhash.xxh3_128(), 0
    with (
        (folder / store.TOKENS).open("wb") as tokens,
        pa.ipc.new_file(str(folder / store.INDEX), store.INDEX_SCHEMA) as index,
    ):
        for sizes in (trained, held):
            for i, span in catalog.spans():
                chosen, edges = np.flatnonzero(sizes[span]), bounds(catalog.size[span])
                if sizes is trained:
                    chunks = _beginnings(catalog.shards[i], edges, sizes[span])
                else:
                    chunks = _endings(catalog.shards[i], edges[chosen + 1], sizes[span][chosen], end_of_text)
                for chunk in chunks:
                    tokens.write(chunk.data)
                    fingerprint.update(chunk.data)
                starts = position + bounds(sizes[span][chosen])
                columns = [catalog.names(i, chosen)["id"], catalog.source[span][chosen], starts[:-1], np.diff(starts)]
                index.write(pa.table(columns, schema=store.INDEX_SCHEMA).combine_chunks())
                position = int(starts[-1])
            fingerprint.update(np.stack([sizes[sizes > 0], catalog.source[sizes > 0]]).astype("<i8").data)
        tokens.write(end_of_text.data)
    store.write_table(folder / store.VOCABULARY, pa.table({"bytes": vocabulary.pieces}))
    for array in (*flatten(vocabulary.pieces), end_of_text):
        fingerprint.update(array.data)
    return {
        "version": store.VERSION,
        "fingerprint": fingerprint.hexdigest(),
        "dtype": vocabulary.dtype.str,
        "end_of_text": vocabulary.end_of_text,
        "sources": catalog.source_names,
        "train_documents": int(np.count_nonzero(trained)),
        "train_tokens": int(trained.sum()),
        "held_out_tokens": int(held.sum()),
        "file_sizes": {name: (folder / name).stat().st_size for name in (store.TOKENS, store.INDEX, store.VOCABULARY)},
    }


def _beginnings(shard: Shard, edges: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The first `sizes` positions of each document. Whole documents that follow each other are read as one."""
    stops = edges[:-1] + sizes
    firsts, lasts = stretches(sizes > 0, np.append(False, stops[:-1] != edges[1:-1]))
    return shard.read(edges[firsts], stops[lasts - 1])


def _endings(shard: Shard, stops: np.ndarray, sizes: np.ndarray, end_of_text: np.ndarray) -> Iterator[np.ndarray]:
    """The last `sizes` positions before `stops`, with end-of-text in place of the first."""
    left, counts = 0, iter(sizes.tolist())
    for chunk in shard.read(stops - sizes + 1, stops):
        if not left:
            left = next(counts) - 1
            yield end_of_text
        left -= len(chunk)
        yield chunk
