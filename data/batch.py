"""What the trainer receives: rows of packed documents.

A document of n tokens takes n + 1 positions. Its inputs are [end-of-text, text...] and its labels are
[text..., end-of-text], so every token is predicted. A piece of a split document keeps its true next token as its
last label. The placeholders of images and clips are inputs, and never labels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.data.arrays import bounds, ranges
from k3train.data.media.items import Item, Media

IGNORED = -100


class Batch(NamedTuple):
    tokens: np.ndarray
    """[rows, length] int32."""
    labels: np.ndarray
    """[rows, length] int32: the next token of the same document, and -100 on padding and for placeholders."""
    first: np.ndarray
    """[rows, length] int32: where in the row this token's document or piece starts. Padding is one document."""
    real: np.ndarray
    """[rows, length] bool: False on padding."""
    text_bytes: int
    """The UTF-8 bytes that the labels stand for."""
    items: Sequence[Item] = ()
    """The images and clips, in reading order, row after row."""


class Row(NamedTuple):
    """Pieces of `tokens`, to be laid side by side. The token after each piece is its last label."""

    tokens: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    media: Media | None = None


def collate(rows: Sequence[Row | None], length: int, token_bytes: np.ndarray) -> Batch:
    """Reads the rows' tokens. `None` is a row of padding, and `token_bytes` gives each token id's bytes of text."""
    shape = (len(rows), length)
    tokens, first = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
    labels = np.full(shape, IGNORED, np.int32)
    real, text_bytes, items = np.zeros(shape, bool), 0, []
    for i, row in enumerate(rows):
        if row is None:
            continue
        edges, positions = bounds(row.sizes), ranges(row.starts, row.sizes)
        used = edges[-1]
        tokens[i, :used] = row.tokens.take(positions)
        labels[i, :used] = row.tokens[1:].take(positions)
        first[i, :used] = np.repeat(edges[:-1], row.sizes)
        first[i, used:], real[i, :used] = used, True
        text_bytes += int(token_bytes.take(labels[i, :used]).sum())
        if row.media:
            labels[i, labels[i] == row.media.markers.pad] = IGNORED
            items += row.media.items(i, row.starts, row.sizes)
    return Batch(tokens, labels, first, real, text_bytes, tuple(items))
