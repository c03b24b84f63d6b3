"""Decodes a batch's items in worker processes, ahead of the step that needs them."""

from collections.abc import Callable, Sequence

import numpy as np

from k3train.data.arrays import groups
from k3train.data.media.items import Item
from k3train.data.media.pixels import PATCH
from k3train.data.processes import process_pool

PATCHES_PER_TASK = 1 << 13
ITEM_COST = 128
"""Opening an image takes as long as decoding this many patches."""


class Decoder:
    def __init__(self, workers: int) -> None:
        """With no workers, items are decoded in the caller when it asks for them. Workers start on first use."""
        self._pool = process_pool(workers) if workers else None

    def submit(self, items: Sequence[Item]) -> Callable[[], np.ndarray]:
        """Returns at once. Calling the result waits for the items' patches, end to end: [patches, 3, 14, 14] uint8."""
        decoders = [item.decode for item in items]
        if self._pool is None:
            return lambda: _decode(decoders)
        costs = np.array([item.patches + ITEM_COST for item in items])
        tasks = [self._pool.submit(_decode, decoders[group]) for group in groups(costs, PATCHES_PER_TASK)]
        return lambda: _decode([task.result for task in tasks])

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _decode(decoders: Sequence[Callable[[], np.ndarray]]) -> np.ndarray:
    return np.concatenate([np.zeros((0, 3, PATCH, PATCH), np.uint8), *(decode() for decode in decoders)])
