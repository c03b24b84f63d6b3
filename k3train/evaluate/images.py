"""Gives each image another's pixels. If the text's loss does not rise, the model was not looking."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from k3train.data import Batch
from k3train.train.batches import Reader


def with_shuffled_images(read: Reader, count: int) -> Reader:
    """Among the first `count` rows. An item takes after the next in size, so most get pixels of their own shape."""
    items = {(row, item.start): item for row in range(count) for item in read([row]).items}
    places = list(items)
    places = sorted((places[i] for i in np.random.default_rng(0).permutation(len(places))), key=lambda p: items[p].grid)
    others = {place: items[other].decode for place, other in zip(places, places[1:] + places[:1], strict=True)}

    def read_shuffled(rows: Sequence[int]) -> Batch:
        batch = read(rows)
        return batch._replace(
            items=[
                item._replace(decode=partial(_fitted, others[rows[item.row], item.start], item.patches))
                for item in batch.items
            ]
        )

    return read_shuffled


def _fitted(decode: Callable[[], np.ndarray], patches: int) -> np.ndarray:
    """Cut short or repeated, to this many patches."""
    pixels = decode()
    return np.resize(pixels, (patches, *pixels.shape[1:]))
