"""Judges text in segments of about a kilobyte, by counts of bytes that mean the same in any language.

The rules name what junk looks like and ask nothing of good text, so books, code and any script pass at any length.
"""

from typing import NamedTuple

import numpy as np

from k3train.data.arrays import Marks, ranges
from k3train.data.prepare.shingles import ODD, Shingles, mix

SEGMENT = 1024
LONGEST_LOOP = 16 * SEGMENT
"""Text that comes again after more than this, such as a licence in each file of a repository, is no loop."""
SHORTEST_JUDGED = 256
"""Below this many bytes, only the rule for binary data applies."""
CODE_OPENS, CODE_CLOSES = (np.isin(np.arange(256), list(some)) for some in (b" \t#<", b",;{"))


class Counts(NamedTuple):
    """One number for each segment."""

    size: np.ndarray
    visible: np.ndarray
    lines: np.ndarray
    alike_lines: np.ndarray
    """Unindented lines that open like an earlier one in the segment, but for their digits."""
    code_lines: np.ndarray
    """Lines that are indented, open with # or <, or follow one that ends in a comma, semicolon or opening brace."""
    unprintable: np.ndarray
    non_ascii: np.ndarray
    letters: np.ndarray
    capitals: np.ndarray
    vowels: np.ndarray
    hex_letters: np.ndarray
    digits: np.ndarray
    clock_times: np.ndarray
    separators: np.ndarray
    symbols: np.ndarray
    """Punctuation that differs from the byte before it, so that rules and underlines count little."""
    words: np.ndarray
    short_words: np.ndarray
    shingles: np.ndarray
    repeats: np.ndarray
    """Shingles that their document has had twice not long before."""
    openings: np.ndarray
    """Distinct first four bytes among the shingles."""


def segment(edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Divides each text evenly. Returns the segments' bounds, and the text of each."""
    sizes = np.diff(edges)
    counts = np.maximum(sizes // SEGMENT, sizes > 0)
    text = np.repeat(np.arange(len(sizes)), counts)
    starts = edges[text] + ranges(np.zeros_like(counts), counts) * sizes[text] // counts[text]
    return np.append(starts, edges[-1]), text


def count(data: np.ndarray, edges: np.ndarray, shingles: Shingles) -> Counts:
    def total(mask: np.ndarray) -> np.ndarray:
        return np.diff(Marks(mask).before(edges.clip(max=len(mask))))

    def within(values: np.ndarray, first: int, last: int) -> np.ndarray:
        return values - np.uint8(first) <= last - first

    lower = data | np.uint8(32)
    letter, digit, high, space = within(lower, 97, 122), within(data, 48, 57), data > 127, data <= 32
    vowel = (lower == 97) | (lower == 101) | (lower == 105) | (lower == 111) | (lower == 117) | (lower == 121)
    colon = (data[1:-1] == 58) & digit[:-2] & digit[2:]
    word_start = space[:-1] & ~space[1:]
    unprintable = (data < 9) | within(data, 14, 31) | (data == 127)
    if high.any():
        latin_symbol = data == 0xC2
        unprintable[:-1] |= latin_symbol[:-1] & (data[1:] < 0xA0)  # C1 controls
        unprintable[:-2] |= (data[:-2] == 0xEF) & (data[1:-1] == 0xBF) & (data[2:] == 0xBD)  # U+FFFD
        unprintable[:-2] |= (data[:-2] == 0xC3) & (data[1:-1] < 0x92) & latin_symbol[2:]  # UTF-8 read as Latin-1
    line_starts = np.flatnonzero(data == 10) + 1
    line_edges = np.searchsorted(line_starts, edges, side="right")
    is_code = CODE_OPENS[data.take(line_starts, mode="clip")] | CODE_CLOSES[data.take(line_starts - 2, mode="clip")]
    visible = shingles.visible.before(edges)
    shingle_edges = np.searchsorted(shingles.places, visible)
    return Counts(
        size=np.diff(edges),
        visible=np.diff(visible),
        lines=np.diff(line_edges),
        alike_lines=np.diff(Marks(_alike(data, line_starts, np.diff(line_edges))).before(line_edges)),
        code_lines=np.diff(Marks(is_code).before(line_edges)),
        unprintable=total(unprintable),
        non_ascii=total(high),
        letters=total(letter),
        capitals=total(within(data, 65, 90)),
        vowels=total(vowel & letter),
        hex_letters=total(within(lower, 97, 102) | (lower == 120)),
        digits=total(digit),
        clock_times=total(colon[:-3] & colon[3:]),
        separators=total((data == 44) | (data == 124)),
        symbols=total(~(letter | digit | high | space)[1:] & (data[1:] != data[:-1])),
        words=total(word_start),
        short_words=total(word_start[:-3] & (space[2:-2] | space[3:-1] | space[4:])),
        shingles=np.diff(shingle_edges),
        repeats=np.diff(Marks(_repeated(shingles.hashes, shingles.counts, 2)).before(shingle_edges)),
        openings=np.diff(Marks(~_repeated(shingles.openings, np.diff(shingle_edges), 1)).before(shingle_edges)),
    )


def _alike(data: np.ndarray, line_starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    openings = data.take(line_starts[:, None] + np.arange(8), mode="clip")
    openings *= openings - np.uint8(48) > 9
    return _repeated(openings.view("<u8").ravel(), counts, 1) & (data.take(line_starts, mode="clip") > 32)


def _repeated(values: np.ndarray, counts: np.ndarray, times: int) -> np.ndarray:
    """Whether each value has already come `times` times lately in its run. One sort of (hash, position) finds them."""
    positions = np.uint64((1 << len(values).bit_length()) - 1)
    keys = np.repeat(mix(np.arange(len(counts), dtype=np.uint64)), counts)
    keys += values
    keys *= ODD[0]  # the high bits of a product depend on all of the value
    keys &= ~positions
    keys |= np.arange(len(values), dtype=np.uint64)
    keys.sort()
    reach = min(positions, np.uint64(times * LONGEST_LOOP // 8))  # there is a shingle for every 8 bytes
    again = keys[times:][keys[times:] - keys[:-times] <= reach]
    repeated = np.zeros(len(values), bool)
    repeated[(again & positions).view(np.int64)] = True
    return repeated


class Rule(NamedTuple):
    reason: str
    shortest: int
    """The fewest segments in a row that are cut out. Good text has the odd table, so weak evidence needs more."""
    matches: np.ndarray


def judge(c: Counts) -> list[Rule]:
    """The segments that look like each kind of junk. Where several rules match, the first names the reason."""
    judged = c.size >= SHORTEST_JUDGED
    in_ascii = judged & (c.non_ascii < 0.02 * c.size)
    unspaced = c.size - c.visible - c.lines < 0.025 * c.size
    base64 = unspaced & (c.letters > 0.3 * c.size) & (c.capitals > 0.2 * c.size) & (c.digits > 0.03 * c.size)
    hexadecimal = (c.digits + c.hex_letters > 0.7 * c.visible) & (c.digits > 0.3 * c.visible)
    escaped = (c.digits + c.hex_letters > 0.6 * c.visible) & (c.hex_letters > 0.95 * c.letters) & unspaced
    hex_dump = (hexadecimal | escaped) & (c.hex_letters > 0.1 * c.visible) & (c.separators < 0.03 * c.visible)
    has_numbers = judged & (c.digits > 0.08 * c.visible)
    is_flat = 2 * c.code_lines <= c.lines  # code may be numeric and repetitive, so weak evidence spares it
    unpronounceable = (c.letters > np.maximum(0.92 * c.visible, 500)) & (c.vowels + c.non_ascii < 0.27 * c.letters)
    no_sentences = (
        in_ascii
        & (c.words > np.maximum(60, 6 * c.lines))
        & (c.letters + c.separators * (c.separators > 0.3 * c.words) > 0.995 * c.visible)
    )
    keywords = no_sentences & ((c.short_words < 0.1 * c.words) | (c.openings < 0.65 * c.shingles))
    repeated, exact = c.repeats > 0.9 * c.shingles, c.repeats > 0.99 * c.shingles
    short_loop = repeated & (c.openings < 0.25 * c.shingles)
    wordy = (c.letters + c.non_ascii > 0.8 * c.visible) & (c.symbols < 0.08 * c.visible)
    varied_loop = wordy & (c.repeats > np.where(in_ascii, 0.55, 0.85) * c.shingles) & (c.openings < 0.4 * c.shingles)
    monotonous = (64 * c.shingles < c.visible) | (c.visible == 0)
    return [
        Rule("binary", 1, c.unprintable > np.maximum(0.03 * c.size, 2)),
        Rule("log", 2, has_numbers & (c.clock_times >= np.maximum(0.4 * c.lines, 2))),
        Rule("encoded", 1, in_ascii & (base64 | hex_dump)),
        Rule("looping", 2, judged & (short_loop | varied_loop) & (is_flat | exact)),
        Rule("looping", 3, judged & (exact | (repeated & is_flat) | monotonous)),
        Rule("log", 4, has_numbers & is_flat & (c.alike_lines > 0.6 * c.lines)),
        Rule("log", 5, has_numbers & is_flat & (c.repeats > 0.4 * c.shingles) & (c.lines >= 3)),
        Rule("encoded", 16, in_ascii & hexadecimal),
        Rule("log", 16, in_ascii & is_flat & (c.digits > 0.22 * c.visible)),
        Rule("low_quality", 2, judged & (unpronounceable | keywords | (c.symbols > 0.65 * c.visible))),
    ]
