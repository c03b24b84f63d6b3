"""Chooses the held-out text, and keeps it out of training.

Deduplication has removed its copies. What is left to find is held-out text inside other documents, such as a file in
its repository or a book in its chapters, so every training token is scanned for windows of held-out tokens.
"""

from pathlib import Path

import numpy as np

from k3train.data.arrays import bounds, by_value, distinct, groups, owners
from k3train.data.prepare.catalog import KEPT, Catalog
from k3train.data.prepare.shard import Shard, mapped
from k3train.data.prepare.shingles import mix
from k3train.data.prepare.workers import Workers

LARGEST_SHARE = 0.02
FEWEST_DOCUMENTS = 8
CHUNK = 1 << 20
WINDOW_BYTES = 64
FEWEST_WINDOWS = 3
SOUGHT = {"hashes": np.int64, "documents": np.int64, "totals": np.int64, "possible": np.bool_}
"""What every scan needs. It is made once and mapped, since an input of many small files has as many scans."""


def hold_out(catalog: Catalog, most: int, work: Path, workers: Workers) -> None:
    """Fills in `catalog.held`. Where the splits share text, the user's held-out set stays, and our choice gives way."""
    kept, family = np.flatnonzero(catalog.reason == KEPT), _families(catalog)
    if catalog.given:
        given = kept[kept < catalog.given]
        catalog.held[given] = catalog.size[given]
    else:
        sizes, visual = catalog.size[kept], catalog.visual[kept]
        digests = catalog.digest[kept if family is None else family[kept]]
        held = choose_held_out(sizes + visual, catalog.source[kept], digests, most, visual > 0)
        catalog.held[kept] = np.minimum(held, sizes)
    hashes, documents = _held_out_windows(catalog)
    seen, sharing = _find_in_training(catalog, hashes, documents, work, workers)
    copied = _exact_copies(catalog)
    if catalog.given:
        originals, holders = np.concatenate([sharing, copied], axis=1)
        catalog.drop(holders, originals, "contains_held_out")
    else:
        totals = np.bincount(documents)
        leaked = np.bincount(documents, np.isin(hashes, seen))
        catalog.held[np.flatnonzero(2 * leaked >= totals.clip(1))] = 0
        digests = catalog.digest[copied[0]]
        catalog.held[np.isin(catalog.digest, digests)] = 0
        if family is not None:
            in_training = kept[catalog.held[kept] == 0]
            families = family[in_training]
            catalog.held[np.isin(family, families)] = 0


def _families(catalog: Catalog) -> np.ndarray | None:
    """The captions of one picture are held out together. A picture with too many for that is a logo, and binds none."""
    if catalog.family is None:
        return None
    is_logo = np.bincount(catalog.family) > max(LARGEST_SHARE * len(catalog.family), FEWEST_DOCUMENTS)
    return np.where(is_logo[catalog.family], np.arange(len(catalog.family)), catalog.family)


def choose_held_out(
    sizes: np.ndarray, sources: np.ndarray, digests: np.ndarray, most: int, whole: np.ndarray | bool = False
) -> np.ndarray:
    """How many positions to hold out from the end of each document: none, all, or an excerpt.

    Each source gives its share. Whole documents are taken in the order of their digests, passing over those that
    would crowd out the others. A source with too few short documents, such as a single book, gives the ends of its
    long ones instead. Documents marked `whole` have media, and give no ends.
    """
    share = min(LARGEST_SHARE, most / sizes.sum())
    held, whole = np.zeros_like(sizes), np.broadcast_to(whole, len(sizes))
    for _, members in by_value(sources):
        members = members[np.argsort(digests[members])]
        budget = int(share * sizes[members].sum())
        is_short = sizes[members] <= np.where(whole[members], budget, budget // FEWEST_DOCUMENTS)
        short, long = members[is_short], members[~is_short][:FEWEST_DOCUMENTS]
        mostly_short = 4 * sizes[short].sum() >= sizes[members].sum()
        taken = short[np.cumsum(sizes[short]) <= (budget if mostly_short else share * sizes[short].sum())]
        held[taken] = sizes[taken]
        if not mostly_short:
            excerpts = np.minimum((budget - sizes[taken].sum()) // len(long), sizes[long] // 2)
            held[long] = np.where((excerpts > 1) & ~whole[long], excerpts, 0)
    return held


def _exact_copies(catalog: Catalog) -> np.ndarray:
    """[2, pairs]: a held-out document and its copy in training. Without deduplication, a short one has no windows."""
    held, trained = np.flatnonzero(catalog.held), np.flatnonzero((catalog.reason == KEPT) & (catalog.held == 0))
    digests, first = np.unique(catalog.digest[held], return_index=True)
    copies = trained[np.isin(catalog.digest[trained], digests)]
    return np.stack([held[first[digests.searchsorted(catalog.digest[copies])]], copies])


def _held_out_windows(catalog: Catalog) -> np.ndarray:
    """[2, windows]: the hash and the document of each, shortest documents first."""
    found, held = [np.zeros((2, 0), np.int64)], (catalog.held > 0) & ~catalog.captions()  # captions share wording
    for shard, span in catalog.spans():
        chosen, stops = np.flatnonzero(held[span]), bounds(catalog.size[span])[1:]
        sizes = catalog.held[span][chosen]
        for group in groups(sizes, CHUNK):
            edges, ends = bounds(sizes[group]), stops[chosen[group]]
            tokens = np.concatenate(list(catalog.shards[shard].read(ends - sizes[group], ends)))
            places, hashes = _windows(tokens)
            document = owners(edges, places)
            whole = places + WINDOW_BYTES // tokens.itemsize <= edges[document + 1]
            found.append(np.stack([hashes, span.start + chosen[group][document]])[:, whole])
    windows = np.concatenate(found, axis=1)
    return windows[:, np.argsort(catalog.held[windows[1]], kind="stable")]


def _find_in_training(
    catalog: Catalog, hashes: np.ndarray, documents: np.ndarray, work: Path, workers: Workers
) -> tuple[np.ndarray, np.ndarray]:
    """`_scan` of all shards. A window that several held-out documents have counts for the first."""
    hashes, first = np.unique(hashes, return_index=True)
    if not len(hashes):
        return hashes, np.zeros((2, 0), np.int64)
    documents, possible = documents[first], np.zeros(1 << (16 * len(hashes)).bit_length(), bool)
    possible[hashes & (len(possible) - 1)] = True  # a cheap test that spares most searches
    for name, array in zip(SOUGHT, (hashes, documents, np.bincount(documents), possible), strict=True):
        (work / name).write_bytes(array.data)
    in_training = np.where(catalog.reason == KEPT, catalog.size - catalog.held, 0)
    tasks = [(catalog.shards[i], span.start, in_training[span], work) for i, span in catalog.spans()]
    seen, sharing = zip(*workers.run("Looking for held-out text", _scan, tasks), strict=True)
    return np.concatenate(seen), np.concatenate(sharing, axis=1)


def _scan(shard: Shard, first: int, in_training: np.ndarray, work: Path) -> tuple[np.ndarray, np.ndarray]:
    """`in_training` is how many of each document's positions are trained on.

    Returns the held-out windows found there, and [2, pairs]: a held-out document, and a training document that has
    half of its windows or is half made of held-out ones.
    """
    hashes, documents, totals, possible = (mapped(work / name, dtype) for name, dtype in SOUGHT.items())
    starts, hits, own = shard.starts(), [np.zeros(0, np.int64)], np.zeros_like(in_training)
    for low in range(0, starts[-1], CHUNK):
        places, found = _windows(shard.tokens(low, min(low + CHUNK + WINDOW_BYTES, starts[-1])))
        near = slice(int(owners(starts, low)), int(starts.searchsorted(low + CHUNK)) + 1)
        counts = np.diff(places.searchsorted((starts[near] - low).clip(max=CHUNK)))
        own[near.start : near.start + len(counts)] += counts
        likely = possible[found & (len(possible) - 1)]
        places, found = low + places[likely], found[likely]
        window, holder = hashes.searchsorted(found).clip(max=len(hashes) - 1), owners(starts, places)
        real = (hashes[window] == found) & (places - starts[holder] < in_training[holder])
        hits.append(holder[real] * len(hashes) + window[real])
    holder, window = np.divmod(distinct(np.concatenate(hits)), len(hashes))
    is_excerpt = 2 * np.bincount(holder, minlength=len(own)) >= own
    pairs, counts = np.unique(holder * len(totals) + documents[window], return_counts=True)
    holder, inside = np.divmod(pairs, len(totals))
    leaked = ((2 * counts >= totals[inside]) | is_excerpt[holder]) & (counts >= FEWEST_WINDOWS)
    return hashes[distinct(window)], np.stack([inside[leaked], first + holder[leaked]])


def _windows(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places and hashes of about one window in 16. The tokens decide which, so a copy gives the same ones."""
    count, short = max(len(tokens) - WINDOW_BYTES // tokens.itemsize + 1, 0), tokens.astype(np.uint16, copy=False)
    places = np.flatnonzero(short[:count] * np.uint16(40503) + short[1 : count + 1] * np.uint16(25013) < 4096)
    words = np.ndarray(count, f"V{WINDOW_BYTES}", tokens, strides=tokens.itemsize)[places].view("<u8")
    multipliers = mix(np.arange(1, WINDOW_BYTES // 8 + 1, dtype=np.uint64)) | np.uint64(1)
    return places, mix(words.reshape(-1, len(multipliers)) @ multipliers).view(np.int64)
