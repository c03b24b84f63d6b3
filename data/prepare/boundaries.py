"""Moves the ends of a run of junk from its segments' edges to where the junk really starts and stops."""

import numpy as np

from k3train.data.prepare.segments import LONGEST_LOOP, SEGMENT

PAIR_BINS = 4096
LINE_BONUS = 20
"""The log-odds in favour of cutting between lines."""


def fit_run(text: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    return _fit_end(text, start, 1, stop - start), _fit_end(text, stop, -1, stop - start)


def second_round(text: np.ndarray, start: int, stop: int) -> int:
    """A loop shows only from its third round. If it repeats exactly, this is where its second begins."""
    low, middle = max(start - 2 * LONGEST_LOOP, 0), min((start + stop) // 2, start + LONGEST_LOOP)
    near = text[low : middle + SEGMENT // 2]
    earlier = near[:-1].tobytes().rfind(near[middle - low :].tobytes())
    period = middle - low - earlier
    if earlier < 0 or period <= 0:
        return start
    differing = np.flatnonzero(near[:earlier] != near[period : earlier + period])
    second = low + period + (int(differing[-1]) + 1 if len(differing) else 0)
    if (stop - second) % period < 8:  # the bytes before the loop happen to end like its rounds
        second += (stop - second) % period
    while second < stop and text[second] & 0xC0 == 0x80:  # inside a character
        second += 1
    return start if start < second - period - SEGMENT // 8 else second  # other junk may lead up to the first round


def _fit_end(text: np.ndarray, end: int, inward: int, size: int) -> int:
    """The likeliest place for bytes and byte pairs to stop resembling the text outside and resemble the run."""

    def places(near: int, far: int) -> np.ndarray:
        """From `near` to `far` bytes inside this end, in that order."""
        found = end + inward * np.arange(near, far)
        return found[(found >= 0) & (found <= len(text))]

    if end in (0, len(text)):
        return int(end)
    zone = places(-3 * SEGMENT, min(size // 2, SEGMENT))
    outside, inside = places(-6 * SEGMENT, -SEGMENT), places(min(size // 8, SEGMENT // 2), min(size, 5 * SEGMENT))
    if len(outside) < SEGMENT // 2:  # the document ends soon, so compare with what there is
        outside = zone[: SEGMENT // 4]
    odds = np.zeros(len(zone))
    for features, bins in ((_bytes, 256), (_pairs, PAIR_BINS)):
        good, junk = (np.bincount(features(text, some), minlength=bins) / len(some) for some in (outside, inside))
        odds += np.log((good + 0.1 / bins) / (junk + 0.1 / bins))[features(text, zone)]
    at_line = (_bytes(text, zone - 1) == 10) | (zone == 0) | (zone == len(text))
    in_character = (_bytes(text, zone) & 0xC0 == 0x80) & (zone < len(text))
    return int(zone[np.argmax(np.where(in_character, -np.inf, np.cumsum(odds) + LINE_BONUS * at_line))])


def _bytes(text: np.ndarray, places: np.ndarray) -> np.ndarray:
    return text.take(places, mode="clip").astype(np.int64)


def _pairs(text: np.ndarray, places: np.ndarray) -> np.ndarray:
    return (_bytes(text, places) * 67 + _bytes(text, places - 1)) % PAIR_BINS
