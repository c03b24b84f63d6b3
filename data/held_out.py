"""Fixed held-out text, packed at any length. It depends on neither seed nor layout."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from k3train.data.arrays import bounds, by_value, owners
from k3train.data.batch import Batch, Row, collate
from k3train.data.media.items import Media
from k3train.data.packing import PackedRows, pack
from k3train.data.store import TokenStore

FEWEST_DOCUMENTS = 32
"""A sample of the held-out split spreads over at least this many documents, where the split has them."""

Choice = Literal["even", "sources", "longest"]
"""Which text is used: `tokens` spread over the split; as many of each source; or the longest documents' first rows."""


def held_out_rows(store: TokenStore, length: int, tokens: int, choice: Choice = "even") -> int:
    """How many rows of `length` the held-out text fills, when at most `tokens` of it are used."""
    return len(_packed(store, length, tokens, choice).edges) - 1


def held_out_batch(store: TokenStore, length: int, tokens: int, rows: Sequence[int], choice: Choice = "even") -> Batch:
    """These rows of the held-out text. A row past `held_out_rows` is all padding."""
    packing, count = _packed(store, length, tokens, choice), held_out_rows(store, length, tokens, choice)
    chosen = [Row(store.tokens, *packing.row(row), store.media) if row < count else None for row in rows]
    return collate(chosen, length, store.vocabulary.token_bytes)


def held_out_sources(store: TokenStore, length: int, tokens: int, rows: Sequence[int], choice: Choice) -> np.ndarray:
    """The source of each position [rows, length] of `held_out_batch`, and -1 on padding."""
    documents, sources = store.split("held_out"), np.full((len(rows), length), -1)
    for line, row in zip(sources, rows, strict=True):
        starts, sizes = _packed(store, length, tokens, choice).row(row)
        line[: sizes.sum()] = documents.sources[owners(documents.starts, starts)].repeat(sizes)
    return sources


def _chosen(store: TokenStore, length: int, tokens: int, choice: Choice) -> tuple[np.ndarray, np.ndarray]:
    """Stretches of the held-out split, as starts and sizes in the store."""
    starts, sizes, sources = store.split("held_out")
    if choice == "longest":
        sizes, shuffled = np.minimum(sizes, length), np.random.default_rng(0).permutation(len(sizes))
        order = shuffled[np.argsort(-sizes[shuffled], kind="stable")]
        order = order[: max(np.count_nonzero(sizes[order].cumsum() <= tokens), 1)]
        return starts[order], sizes[order]
    if choice == "sources":
        samples = [_sample(starts[members], sizes[members], tokens) for _, members in by_value(sources)]
        starts, sizes = (np.concatenate(column) for column in zip(*samples, strict=True))
        return starts, sizes
    return _sample(starts, sizes, tokens)


def _sample(starts: np.ndarray, sizes: np.ndarray, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced stretches of these documents, `tokens` in all."""
    line = bounds(sizes)
    if line[-1] <= tokens:
        return starts, sizes
    taken = np.arange(FEWEST_DOCUMENTS + 1) * tokens // FEWEST_DOCUMENTS
    lows = taken[:-1] + np.arange(FEWEST_DOCUMENTS) * (line[-1] - tokens) // FEWEST_DOCUMENTS
    highs = lows + np.diff(taken)
    points = np.unique(np.concatenate([line, lows, highs]))
    inside = np.searchsorted(lows, points[:-1], side="right") > np.searchsorted(highs, points[:-1], side="right")
    places = points[:-1][inside]
    document = owners(line, places)
    return starts[document] + places - line[document], np.diff(points)[inside]


def _with_their_media(
    store: TokenStore, media: Media, starts: np.ndarray, sizes: np.ndarray, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Takes a document with media whole if it fits a row, and leaves it for a longer length if an item does not."""
    documents = store.split("held_out")
    chosen = owners(documents.starts, starts)
    largest = media.largest(documents.starts, documents.sizes)[chosen]
    whole = (largest > 0) & (documents.sizes[chosen] <= length)
    starts = np.where(whole, documents.starts[chosen], starts)
    stops = np.where(whole, starts + documents.sizes[chosen], starts + sizes)
    starts, stops = np.unique(media.cut_before(np.stack([starts, stops])[:, largest <= length]), axis=1)
    return starts, stops - starts


@lru_cache(maxsize=8)
def _packed(store: TokenStore, length: int, tokens: int, choice: Choice) -> PackedRows:
    starts, sizes = _chosen(store, length, tokens, choice)
    if store.media:
        starts, sizes = _with_their_media(store, store.media, starts, sizes, length)
    rows = -(-int(sizes.sum()) // length)
    while True:
        packing = pack(starts, sizes, sizes <= length, rows, length, np.random.default_rng(0), store.media)
        if not packing.overflow:
            return packing
        rows += -(-packing.overflow // (2 * length))
