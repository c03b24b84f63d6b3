"""Held-out loss: as training logs it, for each source, and by position in the document."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from k3train.data import TokenStore, held_out_batch, held_out_rows
from k3train.data.held_out import Choice, held_out_sources
from k3train.evaluate.images import with_shuffled_images
from k3train.evaluate.scoring import Scored, scored
from k3train.evaluate.trained import Trained


class Loss(NamedTuple):
    tokens: int
    loss: float  # nats a token
    bits_per_byte: float | None  # None where the labels stand for no text


class HeldOut(NamedTuple):
    """A store's held-out text, in rows of `length`. At most `tokens` of it stand behind one figure."""

    trained: Trained
    store: TokenStore
    length: int
    tokens: int

    def loss(self, shuffle_images: bool = False) -> Loss:
        return self._grouped("even", 1, lambda part: np.zeros_like(part.batch.first), shuffle_images)[0]

    def by_source(self) -> dict[str, Loss]:
        sources = partial(held_out_sources, self.store, self.length, self.tokens, choice="sources")
        losses = self._grouped("sources", len(self.store.sources), lambda part: sources(part.rows))
        return {self.store.sources[source]: loss for source, loss in losses.items()}

    def by_position(self) -> dict[range, Loss]:
        """By the number of tokens that a prediction can see, in stretches that double."""
        stops = np.minimum(2 ** np.arange((self.length - 1).bit_length() + 1), self.length)
        index, starts = np.arange(self.length), [0, *stops]
        losses = self._grouped(
            "longest", len(stops), lambda part: stops.searchsorted(index - part.batch.first, "right")
        )
        return {range(starts[stretch] + 1, stops[stretch] + 1): loss for stretch, loss in losses.items()}

    def _grouped(
        self, choice: Choice, count: int, group_of: Callable[[Scored], np.ndarray], shuffle_images: bool = False
    ) -> dict[int, Loss]:
        """`group_of` numbers each position [rows, length] below `count`. Groups with no label are left out."""
        text = self.store, self.length, self.tokens
        read, rows = partial(held_out_batch, *text, choice=choice), held_out_rows(*text, choice)
        sums = np.zeros((3, count))
        for part in scored(
            self.trained, with_shuffled_images(read, rows) if shuffle_images else read, rows, self.length
        ):
            counted = part.batch.labels >= 0
            groups, sizes = group_of(part)[counted], self.store.vocabulary.token_bytes[part.batch.labels[counted]]
            sums += [np.bincount(groups, weights, count) for weights in (None, part.losses[counted], sizes)]
        return {
            group: Loss(int(labels), nats / labels, nats / math.log(2) / text_bytes if text_bytes else None)
            for group, (labels, nats, text_bytes) in enumerate(sums.T.tolist())
            if labels
        }
