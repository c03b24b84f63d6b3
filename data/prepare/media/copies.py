"""Drops documents whose pictures have been seen before, at another size or quality. The first in the input stays."""

from collections import Counter

import numpy as np
import pyarrow as pa

from k3train.data.arrays import bounds, by_value, flatten, owners
from k3train.data.prepare.catalog import KEPT, Catalog
from k3train.data.prepare.dedup import pairs_by_key, write_keys
from k3train.data.prepare.media import likeness
from k3train.data.prepare.media.attachments import LONGEST_ALT_TEXT
from k3train.data.prepare.shard import Shard
from k3train.data.prepare.shingles import estimated_similarity, mix
from k3train.data.prepare.workers import Workers

TITLE = "Finding copies of pictures"
PAIRS_PER_TASK = 1 << 11
ITEMS_AT_ONCE = 1 << 14
SAME_SHAPE = 0.05
MOST_COMPARED = 4


def drop_copies(catalog: Catalog, threshold: float, workers: Workers) -> None:
    """A document goes if `threshold` of its items are copies, and it has nothing else to give.

    That is so if its text is a near copy too, or is only the alt text of pictures that were encoded again. So neither a
    logo that many pages share nor several captions or questions for one file cost any text.
    """
    documents = [span.start + catalog.shards[i].shelf.items()["document"].to_numpy() for i, span in catalog.spans()]
    edges, owner = bounds(np.array([len(found) for found in documents])), np.concatenate(documents)
    tasks = [(catalog.shards[i], edges[i], catalog.reason[documents[i]] == KEPT) for i, _ in catalog.spans()]
    pairs = pairs_by_key(catalog.shards, sum(workers.run(TITLE, _write_keys, tasks)), TITLE, workers)
    later, earlier = owner[pairs].T
    pairs = pairs[(later != earlier) & (later >= catalog.given)]
    chunks = [pairs[start : start + PAIRS_PER_TASK] for start in range(0, len(pairs), PAIRS_PER_TASK)]
    verified = workers.run(TITLE, _verify, [(catalog.shards, edges, chunk) for chunk in chunks])
    pairs, counts = pairs[np.concatenate([np.zeros(0, bool), *verified])], np.bincount(owner)
    digests = np.concatenate([shard.shelf.items()["digest"].to_numpy() for shard in catalog.shards])
    is_caption, catalog.family = catalog.captions(), np.arange(len(catalog.reason))
    for document, members in by_value(owner[pairs[:, 0]]):
        matches = pairs[members][catalog.reason[owner[pairs[members, 1]]] == KEPT]
        if len(set(matches[:, 0].tolist())) >= threshold * counts[document]:
            originals = [other for other, _ in Counter(owner[matches[:, 1]].tolist()).most_common(MOST_COMPARED)]
            alike = [other for other in originals if _text_similarity(catalog, document, other) >= threshold]
            original = (alike or originals)[0]
            is_same_file = (digests[matches[:, 0]] == digests[matches[:, 1]]).any()
            is_alt_text = catalog.bytes[document] <= LONGEST_ALT_TEXT and not is_same_file
            shows_held_out = is_caption[document] and owner[matches[:, 1]].min() < catalog.given
            if is_alt_text or shows_held_out or alike:
                catalog.drop(np.array([document]), np.array([original]), "perceptual_duplicate")
            elif is_caption[document]:
                catalog.family[document] = catalog.family[original]


def _text_similarity(catalog: Catalog, *documents: int) -> float:
    if catalog.bytes[documents[0]] <= LONGEST_ALT_TEXT:  # it has no signature
        return 0
    homes = owners(catalog.edges, np.array(documents))
    signatures = [catalog.shards[i].signatures(n - catalog.edges[i]) for i, n in zip(homes, documents, strict=True)]
    return float(estimated_similarity(*signatures)) if signatures[0].any() else 0


def _sketches(items: pa.Table) -> np.ndarray:
    return flatten(items["sketch"].cast(pa.large_binary()).combine_chunks())[0].reshape(-1, likeness.SKETCH**2)


def _write_keys(shard: Shard, first: int, alive: np.ndarray) -> int:
    items = shard.shelf.items()
    parts = (items[start : start + ITEMS_AT_ONCE] for start in range(0, len(items) + 1, ITEMS_AT_ONCE))
    keys = np.concatenate([likeness.hashes(_sketches(part)) for part in parts])[alive]
    return write_keys(shard, mix(keys.ravel()), np.repeat(first + np.flatnonzero(alive), keys.shape[1]))


def _verify(shards: list[Shard], edges: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Pictures are decoded only where their shapes and sketches agree, and their files differ."""
    numbers = pairs.ravel()
    by_shard, tables, pictures = list(by_value(owners(edges, numbers))), [], []
    for shard, members in by_shard:
        items = shards[shard].shelf.items()
        tables.append(pa.concat_tables(items[i : i + 1] for i in numbers[members] - edges[shard]).combine_chunks())
        pictures += shards[shard].shelf.pictures(tables[-1])
    order = np.argsort(np.concatenate([members for _, members in by_shard]))
    items = pa.concat_tables(tables).take(order)
    sketches, digests = _sketches(items), items["digest"].to_numpy()
    shapes = np.log(items["width"].to_numpy() / items["height"].to_numpy())
    same = digests[::2] == digests[1::2]
    close = likeness.difference(sketches[::2], sketches[1::2]) <= likeness.SKETCH_TOLERANCE
    for pair in np.flatnonzero(~same & close & (abs(shapes[::2] - shapes[1::2]) <= SAME_SHAPE)):
        same[pair] = likeness.is_copy(*(pictures[order[2 * pair + side]].read() for side in (0, 1)))
    return same
