"""Hashes of short stretches of text, and MinHash signatures of them.

A shingle is 16 bytes of a text without its white space, so it needs no notion of a word and survives re-wrapping.
About one position in eight starts one. The bytes there decide which, so copies choose the same positions.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from k3train.data.arrays import Marks, distinct

WINDOW = 1 << 20
"""Text is examined this many bytes at a time, which bounds memory. A larger document has a batch to itself."""
WIDTH = 16
BINS = 128
ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)


class Shingles(NamedTuple):
    hashes: np.ndarray
    openings: np.ndarray
    """The first four bytes of each."""
    places: np.ndarray
    """Where each starts, counted in visible bytes."""
    counts: np.ndarray
    """How many each text has."""
    visible: Marks


def mix(values: np.ndarray) -> np.ndarray:
    """Scrambles 64-bit integers, so that every bit depends on all."""
    values = values * ODD[0]
    values ^= values >> np.uint64(32)
    values *= ODD[2]
    return values ^ (values >> np.uint64(29))


def windows(data: np.ndarray, edges: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """The offset, bytes and text bounds of each window of a batch."""
    for start in range(0, len(data), WINDOW):
        window = data[start : start + WINDOW]
        yield start, window, (edges - start).clip(0, len(window))


def shingle(data: np.ndarray, edges: np.ndarray) -> Shingles:
    is_visible = data > 32
    visible, text = Marks(is_visible), np.concatenate([data.compress(is_visible), np.zeros(WIDTH, np.uint8)])
    edges = visible.before(edges)
    is_start = (
        text[:-WIDTH] * np.uint8(149) + text[1 : 1 - WIDTH] * np.uint8(59) + text[2 : 2 - WIDTH] * np.uint8(103) < 32
    )
    is_start[(edges[1:, None] - np.arange(1, WIDTH)).clip(0)[edges[1:] > 0]] = False  # none crosses its text's end
    places = np.flatnonzero(is_start)
    halves = np.ndarray(len(text) - WIDTH + 1, f"V{WIDTH}", text, strides=1)[places].view("<u8").reshape(-1, 2)
    hashes = mix((halves[:, 0] ^ (halves[:, 0] >> np.uint64(31))) * ODD[1] + halves[:, 1])
    return Shingles(hashes, halves[:, 0].astype(np.uint32), places, np.diff(np.searchsorted(places, edges)), visible)


class MinHash:
    """One-permutation MinHash: a hash's top bits choose one of 128 bins, and each bin keeps its least hash."""

    EMPTY = np.iinfo(np.uint32).max

    def __init__(self, texts: int) -> None:
        self.least = np.full((texts, BINS), self.EMPTY, np.uint32)

    def add(self, shingles: Shingles) -> None:
        bins = np.repeat(np.arange(len(self.least)) * BINS, shingles.counts)
        bins += (shingles.hashes >> np.uint64(57)).view(np.int64)
        np.minimum.at(self.least.reshape(-1), bins, shingles.hashes.astype(np.uint32))

    def signatures(self) -> np.ndarray:
        """[texts, 128] uint8: the low byte of each bin's least hash, and 0 for an empty bin."""
        return np.maximum(self.least.astype(np.uint8), 1) * (self.least != self.EMPTY)


def signatures(data: np.ndarray, edges: np.ndarray) -> np.ndarray:
    minhash = MinHash(len(edges) - 1)
    for _, window, window_edges in windows(data, edges):
        minhash.add(shingle(window, window_edges))
    return minhash.signatures()


def estimated_similarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The share of bins that agree, among those that either signature uses."""
    used = np.count_nonzero(first | second, axis=-1)
    return 1 - np.count_nonzero(first != second, axis=-1) / np.maximum(used, 1)


def similarities(data: np.ndarray, edges: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """The exact Jaccard similarity of the shingles of pairs of texts. Pair i is the texts in slots 2i and 2i + 1."""
    slots, found = slots.astype(np.uint64), [np.zeros(0, np.uint64)]
    labels = (slots >> np.uint64(1) << np.uint64(44)) | (slots & np.uint64(1))
    for _, window, window_edges in windows(data, edges):
        shingles = shingle(window, window_edges)
        found.append(np.repeat(labels, shingles.counts) | (shingles.hashes >> np.uint64(21) << np.uint64(1)))
    keys = distinct(np.concatenate(found))  # by pair, then by 43 bits of hash, then by side
    pair, is_shared = (keys >> np.uint64(44)).view(np.int64), keys[1:] ^ keys[:-1] == 1
    shared, total = (np.bincount(some, minlength=len(slots) // 2) for some in (pair[1:][is_shared], pair))
    return shared / np.maximum(total - shared, 1)
