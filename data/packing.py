"""Best-fit packing of documents into a fixed number of rows.

A document that fits a row stays whole. A longer one gives full rows and a tail, and a tail that fits no gap is cut
again. Only when the rows cannot hold the whole documents is one of those cut too; nothing is ever left out.
A cut that would divide an image or a clip is made before it instead.
"""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from k3train.data.arrays import bounds, chop, owners
from k3train.data.media.items import Media


class PackedRows(NamedTuple):
    """Row i holds pieces `edges[i]` to `edges[i + 1]`."""

    starts: np.ndarray
    sizes: np.ndarray
    edges: np.ndarray
    overflow: int
    """Positions in documents that fit a row but had to be cut."""
    left_out: int = 0
    """Positions that found no row, since an item fitted no gap. They count as overflow too."""

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pieces = slice(self.edges[index], self.edges[index + 1])
        return self.starts[pieces], self.sizes[pieces]


def pack(
    starts: np.ndarray,
    sizes: np.ndarray,
    whole: np.ndarray,
    rows: int,
    length: int,
    rng: np.random.Generator,
    media: Media | None = None,
) -> PackedRows:
    """Packs runs of tokens into rows, in random order. `whole` marks the runs that should not be cut."""
    starts, sizes, run = media.chop(starts, sizes, length) if media else chop(starts, sizes, length)
    whole = whole[run] | (media.largest(starts, sizes) > 0 if media else False)
    order, bundles = _bundle(sizes, whole, length, rng)
    starts, sizes = starts[order], sizes[order]
    line = bounds(sizes)  # all pieces end to end: bundles, and then rows, are stretches of this line

    def step_back(point: int) -> int:
        piece = owners(line, point)
        place = starts[piece] + point - line[piece]
        return int(place - media.cut_before(place)) if media else 0

    firm = whole[order[bundles[:-1]]]
    cuts, cut_rows, overflow = _best_fit(line[bundles], firm, rows, length, step_back if media else None)

    # A cut inside a piece makes two pieces of it.
    piece = owners(line, cuts)
    inside = cuts != line[piece]
    starts = np.insert(starts, piece[inside] + 1, (starts[piece] + cuts - line[piece])[inside])
    line = np.insert(line, piece[inside] + 1, cuts[inside])
    shuffled = np.append(rng.permutation(rows), rows)
    row_of = np.repeat(shuffled[cut_rows], np.diff(np.searchsorted(line, cuts), append=len(starts)))
    by_row = np.argsort(row_of, kind="stable")
    sizes, edges = np.diff(line)[by_row], bounds(np.bincount(row_of, minlength=rows)[:rows])
    return PackedRows(starts[by_row], sizes, edges, overflow, int(sizes[edges[-1] :].sum()))


def _bundle(sizes: np.ndarray, whole: np.ndarray, length: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Ties small documents into random bundles, so that rows mix them and the work per row is bounded.

    Returns an order of the pieces and the bundles' edges in it. Bundles come in all sizes, to suit any gap.
    """
    is_small = whole & (sizes <= length // 32)
    small = rng.permutation(np.flatnonzero(is_small))
    line = bounds(sizes[small])
    marks = np.cumsum(rng.uniform(0, length / 8, size=32 * (line[-1] // length + 1)))
    edges = np.searchsorted(line, marks[marks < line[-1]])
    order = np.concatenate([small, rng.permutation(np.flatnonzero(~is_small))])
    return order, np.unique(np.concatenate([[0], edges, np.arange(len(small), len(sizes) + 1)]))


def _best_fit(
    line: np.ndarray, whole: np.ndarray, rows: int, length: int, step_back: Callable[[int], int] | None
) -> tuple[np.ndarray, np.ndarray, int]:
    """Puts each stretch of `line`, largest first, in the smallest gap that holds it. Tails come last.

    Returns the sorted points where a row's part of the line starts, the row of each, and the overflow. What finds no
    room is in row number `rows`. `step_back` says how far before a point of the line the nearest allowed cut is.
    """
    sizes = np.diff(line)
    full = np.flatnonzero(sizes == length)[:rows]
    cuts, cut_rows = line[full].tolist(), list(range(len(full)))
    rest = np.delete(np.arange(len(sizes)), full)
    rest = rest[np.lexsort((-sizes[rest], ~whole[rest]))]
    gaps: list[int] = []  # gap * rows + row of each row that is partly filled, sorted
    empty, left, overflow, spreading = rows - len(full), int(sizes[rest].sum()), 0, False
    for start, size, keep in zip(line[rest].tolist(), sizes[rest].tolist(), whole[rest].tolist(), strict=True):
        # Near the end, take the largest gap instead, so that spare room does not gather in empty rows.
        spreading = spreading or 2 * left <= empty * length
        left -= size
        while size:
            best = len(gaps) if spreading else bisect_left(gaps, size * rows)
            if best == len(gaps) and empty:
                gap, row, empty = length, rows - empty, empty - 1
            else:
                gap, row = divmod(gaps.pop(min(best, len(gaps) - 1)), rows) if gaps else (0, rows)
            taken = size if size <= gap else gap - (step_back(start + gap) if step_back else 0)
            if (keep and taken < size) or not taken:
                overflow, keep = overflow + size, False
            cuts.append(start)
            cut_rows.append(row if taken else rows)
            if gap > taken:
                insort(gaps, (gap - taken) * rows + row)
            start, size = start + taken, size - (taken or size)
    order = np.argsort(cuts)
    return np.array(cuts, np.int64)[order], np.array(cut_rows, np.int64)[order], overflow
