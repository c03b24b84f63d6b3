"""Decides, for a batch of documents, which to drop and which stretches to cut out of the others."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from k3train.data.arrays import bounds, flatten, stretches, unflatten
from k3train.data.config import DataConfig
from k3train.data.prepare import segments, truncation
from k3train.data.prepare.boundaries import fit_run, second_round
from k3train.data.prepare.scorer import scores
from k3train.data.prepare.shingles import MinHash, shingle, signatures, windows

WORTH_KEEPING = 8
"""A document with this many clean segments in a row stays, however much junk is cut out of it."""


class Cut(NamedTuple):
    document: int
    start: int
    stop: int
    reason: str
    text: np.ndarray


class Filtered(NamedTuple):
    texts: pa.LargeBinaryArray
    """Every document, without its cuts. All other bytes are unchanged."""
    reasons: list[str | None]
    """Why each is dropped, if it is."""
    cuts: list[Cut]
    signatures: np.ndarray


def filter_batch(texts: pa.LargeBinaryArray, config: DataConfig) -> Filtered:
    data, edges = flatten(texts)
    reasons: list[str | None] = [None] * len(texts)
    minhash, judged = MinHash(len(texts)), []
    for offset, window, window_edges in windows(data, edges):
        shingles = shingle(window, window_edges)  # one pass serves the filters and deduplication
        minhash.add(shingles)
        if config.filters:
            segment_edges, owners = segments.segment(window_edges)
            rules = segments.judge(segments.count(window, segment_edges, shingles))
            judged.append(
                (offset + segment_edges[:-1], owners, [rule for rule in rules if rule.reason in config.filters])
            )
    cuts = _find_junk(data, edges, judged, reasons) if judged and judged[0][2] else []
    if "truncated" in config.filters:
        cuts = sorted(cuts + _unfinished_ends(data, edges, reasons, cuts), key=lambda cut: (cut.document, cut.start))
    signed = minhash.signatures()
    if cuts:
        texts, changed = _without(data, edges, cuts), sorted({cut.document for cut in cuts})
        signed[changed] = signatures(*flatten(texts if len(texts) == 1 else texts.take(changed)))
    for document in np.flatnonzero(~signed.any(axis=1)):  # no shingles: it may be all white space
        if not texts[document].as_py().strip():
            reasons[document] = "empty"
    if config.scorer and (left := [document for document, reason in enumerate(reasons) if not reason]):
        is_good = scores(config.scorer, texts.take(left).cast(pa.large_string()).to_pylist()) >= config.min_score
        for document in np.compress(~is_good, left):
            reasons[document] = "scorer"
    return Filtered(texts, reasons, cuts, signed)


def _find_junk(
    data: np.ndarray,
    edges: np.ndarray,
    judged: list[tuple[np.ndarray, np.ndarray, list[segments.Rule]]],
    reasons: list[str | None],
) -> list[Cut]:
    """Fills in `reasons` for documents that are mostly junk, and returns the runs of junk in the others."""
    starts, owners, by_window = zip(*judged, strict=True)
    rules, owner = by_window[0], np.concatenate(owners)
    matches = np.concatenate([[rule.matches for rule in window] for window in by_window], axis=1)  # [rules, segments]
    suspect = matches.any(axis=0)
    if not suspect.any():
        return []
    places, is_first = np.append(np.concatenate(starts), len(data)), np.append(True, owner[1:] != owner[:-1])
    suspect[1:-1] |= suspect[:-2] & suspect[2:] & (owner[:-2] == owner[2:])  # one clean segment does not end a run
    firsts, lasts = stretches(suspect, is_first)
    totals = np.array([bounds(row) for row in matches])
    votes = totals[:, lasts] - totals[:, firsts]  # [rules, runs]
    size = np.bincount(owner, minlength=len(reasons))
    shortest = np.array([[rule.shortest] for rule in rules])
    is_junk = (votes >= shortest).any(axis=0)
    # A run that fills its document needs less evidence.
    is_all = (lasts - firsts > 0.9 * size[owner[firsts]]) & (votes > shortest // 4).any(axis=0)

    def by_document(weights: np.ndarray) -> np.ndarray:
        return np.bincount(owner[firsts], weights, len(reasons))

    is_dropped = by_document((lasts - firsts) * (is_junk | is_all)) > 0.5 * size
    clean_firsts, clean_lasts = stretches(~suspect, is_first)
    is_dropped[owner[clean_firsts[clean_lasts - clean_firsts >= WORTH_KEEPING]]] = False
    leading = _leading(np.array([by_document(row) for row in votes]))
    for document in np.flatnonzero(is_dropped).tolist():
        reasons[document] = rules[leading[document]].reason
    cuts: list[Cut] = []
    for run in np.flatnonzero(is_junk & ~is_dropped[owner[firsts]]):
        document = int(owner[firsts[run]])
        text = data[edges[document] : edges[document + 1]]
        start, stop = fit_run(text, *(places[[firsts[run], lasts[run]]] - edges[document]))
        reason = rules[_leading(votes[:, run])].reason
        if reason == "looping":
            start = second_round(text, start, stop)
        if cuts and cuts[-1].document == document:
            start = max(start, cuts[-1].stop)
        if start < stop:
            cuts.append(Cut(document, start, stop, reason, text[start:stop]))
    return cuts


def _unfinished_ends(data: np.ndarray, edges: np.ndarray, reasons: list[str | None], cuts: list[Cut]) -> list[Cut]:
    ends, cut_up_to = [], {cut.document: cut.stop for cut in cuts}
    for document in np.flatnonzero(np.diff(edges) >= truncation.SHORTEST).tolist():
        if not reasons[document]:
            text = data[edges[document] : edges[document + 1]]
            start = max(len(text) - truncation.unfinished_bytes(text.data), cut_up_to.get(document, 0))
            if start < len(text):
                ends.append(Cut(document, start, len(text), "truncated", text[start:]))
    return ends


def _leading(votes: np.ndarray) -> np.ndarray:
    """The first rule with at least half as many votes as any."""
    return np.argmax(2 * votes >= votes.max(axis=0), axis=0)


def _without(data: np.ndarray, edges: np.ndarray, cuts: list[Cut]) -> pa.LargeBinaryArray:
    points = [0, *(edges[cut.document] + end for cut in cuts for end in (cut.start, cut.stop)), len(data)]
    kept = np.concatenate([data[start:stop] for start, stop in zip(points[::2], points[1::2], strict=True)])
    removed = np.bincount([cut.document for cut in cuts], [len(cut.text) for cut in cuts], len(edges) - 1)
    return unflatten(kept, edges - bounds(removed.astype(np.int64)))
