"""The training documents as endless shuffled streams: one pool for each source and length bucket.

A place in a pool's stream is a count of tokens, so a stage can go on exactly where the one before it stopped,
whatever its length or mixture. The unit of shuffling is a span: a document, or a part of a very long one.
"""

from functools import lru_cache
from itertools import pairwise

import numpy as np

from k3train.data.arrays import bounds, chop, owners
from k3train.data.curriculum import Curriculum
from k3train.data.store import TokenStore

GROUPS = 1 << 14
"""An epoch shuffles at most this many groups of spans, so that reaching any epoch is cheap. Group g holds spans
g, g + GROUPS, and so on: an even sample of the pool."""
SHORTEST_SPAN = 1 << 14


class Pool:
    """The documents of one source with more than `longer_than` and at most `up_to` positions."""

    def __init__(
        self,
        source: str,
        longer_than: int,
        up_to: int,
        starts: np.ndarray,
        sizes: np.ndarray,
        seed: list[int],
        needs: int = 0,
    ) -> None:
        self.source, self.longer_than, self.up_to = source, longer_than, up_to
        self.needs = needs
        """The positions of its largest image or clip. A stage with shorter rows does not read it."""
        self.tokens = int(sizes.sum())
        groups = min(len(sizes), GROUPS)
        self._starts, self._sizes = (np.pad(x, (0, -len(x) % groups)).reshape(-1, groups).T for x in (starts, sizes))
        self._group_sizes = self._sizes.sum(axis=1)
        self._seed = seed
        self._epoch = lru_cache(maxsize=2)(self._shuffle)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        order = np.random.default_rng([*self._seed, epoch]).permutation(len(self._group_sizes))
        return order, bounds(self._group_sizes[order])

    def nearest_cut(self, place: int, length: int) -> int:
        """The nearest place where a span, or one of its pieces of `length`, starts."""
        epoch, within = divmod(place, self.tokens)
        order, edges = self._epoch(epoch)
        group = owners(edges, within)
        spans = edges[group] + bounds(self._sizes[order[group]])
        span = owners(spans, within)
        before = within - (within - spans[span]) % length
        after = min(before + length, spans[span + 1])
        return place - within + int(before if within - before < after - within else after)

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Where the stream's tokens from `start` to `stop` lie in the store: starts and sizes."""
        runs = [np.zeros((2, 0), np.int64)]
        for epoch in range(start // self.tokens, -(-stop // self.tokens)):
            order, edges = self._epoch(epoch)
            low, high = max(start - epoch * self.tokens, 0), stop - epoch * self.tokens
            first = owners(edges, low)
            groups = order[first : edges.searchsorted(high)]
            places = edges[first] + bounds(self._sizes[groups].ravel())
            clipped = places.clip(low, high)
            starts, sizes = self._starts[groups].ravel() + (clipped - places)[:-1], np.diff(clipped)
            runs.append(np.stack([starts[sizes > 0], sizes[sizes > 0]]))
        starts, sizes = np.concatenate(runs, axis=1)
        return starts, sizes


def bucket_edges(curriculum: Curriculum) -> list[int]:
    """Powers of two and the stages' lengths. They do not depend on mixtures, so a new mixture keeps the streams."""
    return sorted({0, *(1 << power for power in range(10, 48)), *(stage.length for stage in curriculum.stages)})


def make_pools(store: TokenStore, curriculum: Curriculum, seed: int) -> list[Pool]:
    edges = bucket_edges(curriculum)
    longest = max(stage.length for stage in curriculum.stages)
    span = -(-SHORTEST_SPAN // longest) * longest
    starts, sizes, sources = store.split("train")
    keys = sources * len(edges) + np.searchsorted(edges, sizes) - 1
    lengths = sorted({stage.length for stage in curriculum.stages})
    largest = store.media.largest(starts, sizes) if store.media else None
    per_wait = len(store.sources) * len(edges)
    if largest is not None:  # documents wait apart for the first length that holds their items
        keys += np.searchsorted(lengths, largest) * per_wait
    order = np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")  # narrow keys sort by radix
    pools = []
    for key, (low, high) in enumerate(pairwise(bounds(np.bincount(keys)).tolist())):
        if low < high:
            wait, members = key // per_wait, order[low:high]
            source, bucket = divmod(key % per_wait, len(edges))
            spans = chop(starts[members], sizes[members], span)[:2]
            longer_than, up_to = edges[bucket : bucket + 2]
            stream = [seed, source, up_to, *[wait] * (wait > 0)]
            needs = 0 if largest is None else int(largest[members].max())
            pools.append(Pool(store.sources[source], longer_than, up_to, *spans, stream, needs))
    return pools
