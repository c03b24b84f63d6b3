"""Filters a document that has media, and tokenises the text between its items."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from k3train.data.arrays import bounds
from k3train.data.config import DataConfig
from k3train.data.prepare.filters import Cut, filter_batch
from k3train.data.prepare.media.attachments import LONGEST_ALT_TEXT, LONGEST_CAPTION, Record
from k3train.data.prepare.media.shelf import ShelfWriter
from k3train.data.prepare.shingles import BINS, signatures
from k3train.data.prepare.tokenizer import Tokenizer

UNSIGNED = np.zeros(BINS, np.uint8)


class Illustrated(NamedTuple):
    labels: tuple
    """Its id and source, the reason and detail if it is dropped, its bytes of text before cuts, and its digest."""
    texts: list[bytes]
    """The text before each item, and then the rest."""
    items: list[dict]
    cuts: list[Cut]
    losses: list[dict]
    """The media that is cut out, as rows of the shard's cuts."""
    signature: np.ndarray


def illustrate(record: Record, number: int, shelf: ShelfWriter, config: DataConfig) -> Illustrated:
    """A caption goes with its media, if half of that is lost. A longer text stays, unless it is junk itself."""
    text, reason, detail, signature = record.text, None, None, UNSIGNED
    cuts: list[Cut] = []
    if len(text) > LONGEST_CAPTION:  # it may well stop in mid-sentence, where an image goes on
        rules = replace(config, filters=[name for name in config.filters if name != "truncated"])
        kept, (reason,), cuts, (signature,) = filter_batch(pa.array([text], pa.large_binary()), rules)
        text, reason = kept[0].as_py(), None if reason == "empty" else reason
    elif len(text) > LONGEST_ALT_TEXT:
        (signature,) = signatures(np.frombuffer(text, np.uint8), np.array([0, len(text)]))
    items, places, losses, lost = [], [], [], []
    for attachment in record.media if reason is None else ():
        rows, left_out = shelf.load(attachment, number)
        items += rows
        places += [attachment.place - sum(_bytes_before(cut, attachment.place) for cut in cuts)] * len(rows)
        lost += [] if rows else left_out
        nothing = {"start": attachment.place, "bytes": 0, "tokens": 0}
        losses += [{"reason": loss.reason, "excerpt": loss.detail, **nothing} for loss in left_out]
    shelf.stamps += record.stamps
    if 2 * len(lost) >= len(record.media) and len(record.text) <= LONGEST_CAPTION:
        reason, detail, items, places, losses = lost[0].reason, lost[0].detail, [], [], []
    seed = xxhash.xxh3_64_intdigest(repr((places, [item["digest"] for item in items])).encode()) if items else 0
    labels = (record.id, record.source, reason, detail, len(record.text), xxhash.xxh3_64_intdigest(text, seed))
    texts = [text[start:stop] for start, stop in pairwise([0, *places, len(text)])]
    return Illustrated(labels, texts, items, cuts, losses, signature)


def _bytes_before(cut: Cut, place: int) -> int:
    return max(min(cut.stop, place) - cut.start, 0)


def tokenise(documents: Sequence[Illustrated], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray, list[dict]]:
    """The tokens of all their texts, each document's count, and the items with their places."""
    tokens, counts = tokenizer.encode(pa.array([text for each in documents for text in each.texts], pa.large_binary()))
    ends, firsts = bounds(counts).tolist(), bounds(np.array([len(each.texts) for each in documents])).tolist()
    items = [
        item | {"place": 1 + ends[first + 1 + number] - ends[first]}
        for document, first in zip(documents, firsts, strict=False)
        for number, item in enumerate(document.items)
    ]
    return tokens, np.diff(np.take(ends, firsts)), items
