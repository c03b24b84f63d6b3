"""Best-fit packing of documents into a fixed number of rows.

A document that fits a row stays whole. A longer one gives full rows and a tail, and a tail that fits no gap is cut
again. Only when the rows cannot hold the whole documents is one of those cut too; nothing is ever left out.
"""

from bisect import bisect_left, insort
from typing import NamedTuple

import numpy as np

from k3train.data.arrays import bounds, chop, owners


class Packing(NamedTuple):
    """Row i holds pieces `edges[i]` to `edges[i + 1]`."""

    starts: np.ndarray
    sizes: np.ndarray
    edges: np.ndarray
    overflow: int
    """Positions in documents that fit a row but had to be cut."""

    def row(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        pieces = slice(self.edges[index], self.edges[index + 1])
        return self.starts[pieces], self.sizes[pieces]


def pack(
    starts: np.ndarray, sizes: np.ndarray, whole: np.ndarray, rows: int, length: int, rng: np.random.Generator
) -> Packing:
    """Packs runs of tokens into rows, in random order. `whole` marks the runs that should not be cut."""
    starts, sizes, run = chop(starts, sizes, length)
    order, bundles = _bundle(sizes, whole[run], length, rng)
    starts, sizes = starts[order], sizes[order]
    line = bounds(sizes)  # all pieces end to end: bundles, and then rows, are stretches of this line
    cuts, cut_rows, overflow = _best_fit(line[bundles], whole[run[order[bundles[:-1]]]], rows, length)

    # A cut inside a piece makes two pieces of it.
    piece = owners(line, cuts)
    inside = cuts != line[piece]
    starts = np.insert(starts, piece[inside] + 1, (starts[piece] + cuts - line[piece])[inside])
    line = np.insert(line, piece[inside] + 1, cuts[inside])
    row_of = np.repeat(rng.permutation(rows)[cut_rows], np.diff(np.searchsorted(line, cuts), append=len(starts)))
    by_row = np.argsort(row_of, kind="stable")
    return Packing(starts[by_row], np.diff(line)[by_row], bounds(np.bincount(row_of, minlength=rows)), overflow)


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


def _best_fit(line: np.ndarray, whole: np.ndarray, rows: int, length: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Puts each stretch of `line`, largest first, in the smallest gap that holds it. Tails come last.

    Returns the sorted points where a row's part of the line starts, the row of each, and the overflow.
    """
    sizes = np.diff(line)
    full = np.flatnonzero(sizes == length)
    cuts, cut_rows = line[full].tolist(), list(range(len(full)))
    rest = np.flatnonzero(sizes < length)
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
                gap, row = divmod(gaps.pop(min(best, len(gaps) - 1)), rows)
            if keep and gap < size:
                overflow, keep = overflow + size, False
            cuts.append(start)
            cut_rows.append(row)
            if gap > size:
                insort(gaps, (gap - size) * rows + row)
                break
            start, size = start + gap, size - gap
    order = np.argsort(cuts)
    return np.array(cuts, np.int64)[order], np.array(cut_rows, np.int64)[order], overflow
