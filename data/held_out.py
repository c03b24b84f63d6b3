"""Fixed held-out text, packed at any length. It depends on neither seed nor layout."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from k3train.data.arrays import bounds, owners
from k3train.data.batch import Batch, Row, collate
from k3train.data.packing import Packing, pack
from k3train.data.store import TokenStore

FEWEST_DOCUMENTS = 32
"""A sample of the held-out split spreads over at least this many documents, where the split has them."""


def held_out_rows(store: TokenStore, length: int, tokens: int) -> int:
    """How many rows of `length` the held-out text fills, when at most `tokens` of it are used."""
    return len(_packed(store, length, tokens).edges) - 1


def held_out_batch(store: TokenStore, length: int, tokens: int, rows: Sequence[int]) -> Batch:
    """These rows of the held-out text. A row past `held_out_rows` is all padding."""
    packing, count = _packed(store, length, tokens), held_out_rows(store, length, tokens)
    chosen = [Row(store.tokens, *packing.row(row)) if row < count else None for row in rows]
    return collate(chosen, length, store.vocabulary.token_bytes)


def _sample(store: TokenStore, tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Evenly spaced stretches of the held-out split, `tokens` in all, as starts and sizes in the store."""
    starts, sizes, _ = store.split("held_out")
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


@lru_cache(maxsize=8)
def _packed(store: TokenStore, length: int, tokens: int) -> Packing:
    starts, sizes = _sample(store, tokens)
    rows = -(-int(sizes.sum()) // length)
    while True:
        packing = pack(starts, sizes, sizes <= length, rows, length, np.random.default_rng(0))
        if not packing.overflow:
            return packing
        rows += -(-packing.overflow // (2 * length))
