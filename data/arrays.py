"""Ragged arrays: many runs of different sizes, laid end to end in one flat array."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import pyarrow as pa


def bounds(sizes: np.ndarray) -> np.ndarray:
    """Where each run starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`arange(start, start + size)` of every run, end to end."""
    edges = bounds(sizes)
    indices = np.repeat(starts - edges[:-1], sizes)
    indices += np.arange(edges[-1])
    return indices


def chop(starts: np.ndarray, sizes: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cuts runs into pieces of `limit` and a shorter tail. Returns the pieces' starts and sizes, and each one's run."""
    if sizes.max(initial=0) <= limit:
        return starts, sizes, np.arange(len(sizes))
    counts = -(-sizes // limit)
    run = np.repeat(np.arange(len(sizes)), counts)
    within = ranges(np.zeros_like(counts), counts) * limit
    return starts[run] + within, np.minimum(sizes[run] - within, limit), run


def owners(edges: np.ndarray, places: np.ndarray | int) -> np.ndarray:
    """The run that each place lies in."""
    return edges.searchsorted(cast(np.ndarray, places), side="right") - 1


def groups(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Consecutive runs that hold at most `limit` together. A larger run is a group of its own."""
    edges, start = bounds(sizes), 0
    while start < len(sizes):
        stop = max(int(owners(edges, edges[start] + limit)), start + 1)
        yield slice(start, stop)
        start = stop


def stretches(mask: np.ndarray, breaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and stops of the stretches where `mask` holds. None goes on into an element marked in `breaks`."""
    joined = mask[1:] & mask[:-1] & ~breaks[1:]
    return np.flatnonzero(mask & ~np.append(False, joined)), np.flatnonzero(mask & ~np.append(joined, False)) + 1


def flatten(texts: pa.LargeBinaryArray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all texts and each text's bounds, without a copy of the bytes."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data, np.uint8)[edges[0] : edges[-1]], edges - edges[0]


def unflatten(data: np.ndarray, edges: np.ndarray) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(edges, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(edges) - 1, buffers)


class Marks:
    """Counts the marked elements of any ranges, 64 at a time: many times faster than summing the mask."""

    def __init__(self, mask: np.ndarray) -> None:
        self.words = np.zeros(len(mask) // 64 + 2, "<u8")
        self.words.view(np.uint8)[: -(-len(mask) // 8)] = np.packbits(mask, bitorder="little")
        self.totals = bounds(np.bitwise_count(self.words))

    def before(self, places: np.ndarray) -> np.ndarray:
        word, below = places >> 6, (np.uint64(1) << (places & 63).astype(np.uint64)) - np.uint64(1)
        return self.totals[word] + np.bitwise_count(self.words[word] & below)


def distinct(values: np.ndarray) -> np.ndarray:
    """`np.unique` by sorting, which on integers is many times faster than its hash table."""
    values = np.sort(values)
    return values[np.append(True, values[1:] != values[:-1])[: len(values)]]


def by_value(values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, and the indices that hold it, in order."""
    order = np.argsort(values, kind="stable")
    for members in np.split(order, np.flatnonzero(np.diff(values[order])) + 1) if len(values) else ():
        yield int(values[members[0]]), members
