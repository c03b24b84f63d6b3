"""Copies what is kept from the shards into the store's files: the training split, and then the held-out one."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from k3train.data import store
from k3train.data.arrays import bounds, flatten, stretches
from k3train.data.prepare.catalog import KEPT, Catalog
from k3train.data.prepare.media.weave import Weaver, with_markers
from k3train.data.prepare.shard import Shard
from k3train.data.prepare.tokenizer import Tokenizer


def assemble(catalog: Catalog, tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """Returns the manifest. Its fingerprint covers the tokens, boundaries, sources, split, vocabulary and media."""
    # A document that gives an excerpt becomes two, and each needs an end-of-text token.
    trained = np.where(
        (catalog.reason == KEPT) & (catalog.held < catalog.size), catalog.size - (catalog.held - 1).clip(0), 0
    )
    held = np.where(catalog.reason == KEPT, catalog.held, 0)
    has_media = catalog.visual[catalog.reason == KEPT].any()
    vocabulary, markers = with_markers(tokenizer) if has_media else (tokenizer.vocabulary, None)
    end_of_text = np.array([vocabulary.end_of_text], vocabulary.dtype)
    fingerprint, position, totals = xxhash.xxh3_128(), 0, []
    with ExitStack() as files:
        tokens = files.enter_context((folder / store.TOKENS).open("wb"))
        index = files.enter_context(pa.ipc.new_file(str(folder / store.INDEX), store.INDEX_SCHEMA))
        weaver = Weaver(folder, markers, files) if markers else None
        for text in (trained, held):
            sizes = np.where(text > 0, text + catalog.visual, 0) if weaver else text
            for i, span in catalog.spans():
                chosen, edges = np.flatnonzero(text[span]), bounds(catalog.size[span])
                if text is trained:
                    chunks = _beginnings(catalog.shards[i], edges, text[span])
                else:
                    chunks = _endings(catalog.shards[i], edges[chosen + 1], text[span][chosen], end_of_text)
                for chunk in weaver.weave(catalog.shards[i].shelf, chunks, text[span], position) if weaver else chunks:
                    tokens.write(data := chunk.astype(vocabulary.dtype, copy=False).data)
                    fingerprint.update(data)
                starts = position + bounds(sizes[span][chosen])
                columns = [catalog.names(i, chosen)["id"], catalog.source[span][chosen], starts[:-1], np.diff(starts)]
                index.write(pa.table(columns, schema=store.INDEX_SCHEMA).combine_chunks())
                position = int(starts[-1])
            fingerprint.update(np.stack([sizes[sizes > 0], catalog.source[sizes > 0]]).astype("<i8").data)
            totals.append(int(sizes.sum()))
        tokens.write(end_of_text.data)
    store.write_table(folder / store.VOCABULARY, pa.table({"bytes": vocabulary.pieces}))
    for array in (*flatten(vocabulary.pieces), end_of_text):
        fingerprint.update(array.data)
    fingerprint.update(weaver.digest.digest() if weaver else b"")
    names = store.TEXT_FILES + store.MEDIA_FILES * bool(markers)
    return {
        "version": store.MEDIA_VERSION if markers else store.VERSION,
        "fingerprint": fingerprint.hexdigest(),
        "dtype": vocabulary.dtype.str,
        "end_of_text": vocabulary.end_of_text,
        **({"markers": markers._asdict()} if markers else {}),
        "sources": catalog.source_names,
        "train_documents": int(np.count_nonzero(trained)),
        "train_tokens": totals[0],
        "held_out_tokens": totals[1],
        "file_sizes": {name: (folder / name).stat().st_size for name in names},
    }


def _beginnings(shard: Shard, edges: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The first `sizes` positions of each document. Whole documents that follow each other are read as one."""
    stops = edges[:-1] + sizes
    firsts, lasts = stretches(sizes > 0, np.append(False, stops[:-1] != edges[1:-1]))
    return shard.read(edges[firsts], stops[lasts - 1])


def _endings(shard: Shard, stops: np.ndarray, sizes: np.ndarray, end_of_text: np.ndarray) -> Iterator[np.ndarray]:
    """The last `sizes` positions before `stops`, with end-of-text in place of the first."""
    left, counts = 0, iter(sizes.tolist())
    for chunk in shard.read(stops - sizes, stops):
        if not left:
            left, chunk = next(counts), np.concatenate([end_of_text, chunk[1:]])
        left -= len(chunk)
        yield chunk
