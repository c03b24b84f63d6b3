"""Exact and near deduplication, out of core. Of a set of copies, the first in the input stays.

Each shard writes its documents' keys to disk, sorted. A task reads one range of keys from all shards and pairs
documents that share one. The keys are first whole-text digests, and then the 16 bands of the MinHash signatures.
Every pair is verified, and a document goes only for a match with one that stays, so weak matches form no chains.
"""

from itertools import pairwise

import numpy as np

from k3train.data.arrays import bounds, by_value, distinct, groups, owners
from k3train.data.prepare.catalog import KEPT, Catalog
from k3train.data.prepare.shard import Shard, mapped
from k3train.data.prepare.shingles import BINS, WINDOW, estimated_similarity, mix, similarities
from k3train.data.prepare.workers import Workers
from k3train.data.vocabulary import Vocabulary

KEYS_PER_TASK = 1 << 21
PAIRS_PER_TASK = 1 << 18
FEWEST_BINS = 3
"""A band with fewer bins in use would pair short documents that have next to nothing in common."""
UNSURE = 0.12
"""Within this of the threshold, three standard errors of a signature's estimate, the texts themselves are compared."""
LARGEST_COMPARED = 1 << 24
"""For a pair of more tokens than this the estimate decides alone, which bounds memory."""


def deduplicate(catalog: Catalog, vocabulary: Vocabulary, threshold: float, workers: Workers) -> None:
    starts = np.concatenate([bounds(catalog.size[span])[:-1] for _, span in catalog.spans()])  # each in its own shard
    for reason, least in [("duplicate", 1.0), *[("near_duplicate", threshold)] * (threshold < 1)]:
        title = f"Finding {reason.replace('_', ' ')}s"
        pairs = _candidates(catalog, least == 1, title, workers)
        chunks = [pairs[start : start + PAIRS_PER_TASK] for start in range(0, len(pairs), PAIRS_PER_TASK)]
        tasks = [(catalog.shards, catalog.edges, x, starts[x], catalog.size[x], vocabulary, least) for x in chunks]
        dropped: dict[int, int] = {}
        for chunk, verified in zip(chunks, workers.run(title, _verify, tasks), strict=True):
            for later, earlier in zip(*chunk[verified].T.tolist(), strict=True):
                if earlier not in dropped and later >= catalog.given:
                    dropped.setdefault(later, earlier)
        catalog.drop(np.fromiter(dropped, np.int64), np.fromiter(dropped.values(), np.int64), reason)


def _candidates(catalog: Catalog, exact: bool, title: str, workers: Workers) -> np.ndarray:
    """[pairs, 2]: a document and an earlier one that shares a key with it, sorted."""
    alive = (catalog.reason == KEPT) & (exact or catalog.visual == 0)  # a digest covers media, and a signature does not
    tasks = [(catalog.shards[i], span.start, alive[span], exact) for i, span in catalog.spans()]
    return pairs_by_key(catalog.shards, sum(workers.run(title, _write_keys, tasks)), title, workers)


def pairs_by_key(shards: list[Shard], keys: int, title: str, workers: Workers) -> np.ndarray:
    """[pairs, 2] of the owners that `write_keys` gave each shard, with this many keys in all."""
    count = keys // KEYS_PER_TASK + 1
    points = [(2**64 - 1) * i // count for i in range(count + 1)]
    found = workers.run(title, _pair, [(shards, low, high) for low, high in pairwise(points)])
    packed = distinct(np.concatenate(found))
    return np.stack([packed >> np.uint64(32), packed & np.uint64(2**32 - 1)], axis=1).astype(np.int64)


def _write_keys(shard: Shard, first: int, alive: np.ndarray, exact: bool) -> int:
    documents = np.flatnonzero(alive)
    if exact:
        keys = shard.documents()["digest"].to_numpy()[documents]
    else:
        signatures = shard.signatures(documents)
        usable = np.flatnonzero(np.bitwise_count((signatures != 0).view("<u8")) >= FEWEST_BINS)
        rows, bands = np.divmod(usable, BINS // 8)
        keys, documents = mix(mix(signatures.view("<u8").ravel()[usable]) + bands.astype(np.uint64)), documents[rows]
    return write_keys(shard, keys, documents + first)


def write_keys(shard: Shard, keys: np.ndarray, numbers: np.ndarray) -> int:
    order = np.argsort(keys)
    (shard.folder / "keys").write_bytes(keys[order].data)
    (shard.folder / "owners").write_bytes(numbers[order].astype(np.uint32).data)
    return len(keys)


def _pair(shards: list[Shard], low: int, high: int) -> np.ndarray:
    """Pairs each document with the first and with the previous one that has its key, as later << 32 | earlier."""
    columns = []
    for shard in shards:
        keys, documents = mapped(shard.folder / "keys", np.uint64), mapped(shard.folder / "owners", np.uint32)
        part = slice(keys.searchsorted(np.uint64(low)), keys.searchsorted(np.uint64(high), side="right"))
        columns.append((np.array(keys[part]), np.array(documents[part])))
    keys, documents = map(np.concatenate, zip(*columns, strict=True))
    order = np.argsort(keys)
    keys = keys[order]
    same = keys[1:] == keys[:-1]
    shared = np.flatnonzero(np.append(same, False) | np.append(False, same))[: len(keys)]
    keys, documents = keys[shared], documents[order[shared]].astype(np.uint64)
    documents = documents[np.lexsort((documents, keys))]
    first = keys.searchsorted(keys)
    later = np.flatnonzero(first != np.arange(len(keys)))
    high_bits = documents[later] << np.uint64(32)
    return distinct(np.concatenate([high_bits | documents[first[later]], high_bits | documents[later - 1]]))


def _verify(
    shards: list[Shard],
    edges: np.ndarray,
    pairs: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    vocabulary: Vocabulary,
    least: float,
) -> np.ndarray:
    """Whether each pair is at least this similar. `starts` and `sizes` are [pairs, 2], and say where the tokens are."""
    documents = pairs.ravel()
    home = owners(edges, documents)
    signatures = np.empty((len(documents), BINS), np.uint8)
    spans = np.stack([starts, starts + sizes], -1).reshape(-1, 2)
    for shard, members in by_value(home):
        signatures[members] = shards[shard].signatures(documents[members] - edges[shard])
    estimates = estimated_similarity(signatures[::2], signatures[1::2])
    if least == 1:  # equal digests, confirmed by equal signatures and sizes
        return (estimates == 1) & (sizes[:, 0] == sizes[:, 1])
    unsure = np.flatnonzero((abs(estimates - least) < UNSURE) & (sizes.sum(axis=1) <= LARGEST_COMPARED))
    for group in groups(sizes[unsure].sum(axis=1), WINDOW):
        slots = np.arange(len(documents)).reshape(-1, 2)[unsure[group]].ravel()
        estimates[unsure[group]] = _compare(shards, home[slots], spans[slots], vocabulary)
    return estimates >= least


def _compare(shards: list[Shard], home: np.ndarray, spans: np.ndarray, vocabulary: Vocabulary) -> np.ndarray:
    by_shard = list(by_value(home))
    tokens = np.concatenate([chunk for shard, members in by_shard for chunk in shards[shard].read(*spans[members].T)])
    order = np.concatenate([members for _, members in by_shard])
    return similarities(*vocabulary.texts(tokens, np.diff(spans[order]).ravel()), order)
