"""Ragged arrays: many runs of different sizes, laid end to end in one flat array."""

import numpy as np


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
