"""Synthetic long-range tasks, written into real text. Each fills a row exactly and is one document.

The notes that a task needs are spread evenly over the row and its questions come last, so no local span answers them.

    needles   [code 4821 is 9041] ...                 [code 4821? 9041]
    chains    [4821 to 0377] ... [0377 to 9041] ...   [4821 ends at? 9041]
    sums      [box 4821 gets 3] ... [box 4821 gets 5] [box 4821? 8]
    reorder   [part 0377] text ... [part 4821] text   [order? 4821 0377]
    recall    [QXB kwe] ...                           [QXB kwe]

`recall` has eight times the notes of the others, and a question repeats its note, so a small model learns it soonest.
"""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from k3train.data.arrays import bounds, flatten
from k3train.data.config import SHORTEST_TASK
from k3train.data.store import Split, TokenStore

MOST_NOTES = 512
MOST_HELD_OUT_NOTES = 64
"""More would take numbers of four digits, and a long row would test those rather than its length."""
TOKENS_PER_NOTE = 256
MOST_RECALLS = 256
TOKENS_PER_RECALL = 32
NUDGE = 24
"""A note moves up to this many tokens on, to sit between lines or words."""


class Sample(NamedTuple):
    tokens: np.ndarray
    """[length + 1]: end-of-text, the text, end-of-text. Inputs leave out the last, and labels the first."""
    answers: np.ndarray
    """[questions, 2]: where each answer starts and stops in `tokens`."""
    evidence: np.ndarray
    """[questions]: where the first note that each answer needs starts in `tokens`."""


Questions = list[tuple[str, str]]
Notes = list[list[str]]
"""Equal groups of notes. Each group is scattered over its own stretch of the row.

End to end, the notes serve the questions in turn, and then again from the first."""


def _keys(count: int, rng: np.random.Generator) -> list[str]:
    digits = len(str(count)) + 1
    return [f"{key:0{digits}}" for key in rng.choice(10**digits, count, replace=False)]


def _needles(count: int, rng: np.random.Generator) -> tuple[Notes, Questions]:
    pairs = list(zip(_keys(count, rng), _keys(count, rng), strict=True))
    return [[f"code {key} is {value}"] for key, value in pairs], [(f"code {key}?", value) for key, value in pairs]


def _chains(count: int, rng: np.random.Generator) -> tuple[Notes, Questions]:
    hops = int(rng.integers(2, min(count // 2, 4) + 1)) if count >= 4 else 2
    chains = np.array(_keys(max(count // hops, 2) * (hops + 1), rng)).reshape(-1, hops + 1)
    notes = [[f"{chain[hop]} to {chain[hop + 1]}" for chain in chains] for hop in rng.permutation(hops)]
    return notes, [(f"{chain[0]} ends at?", chain[-1]) for chain in chains]


def _sums(count: int, rng: np.random.Generator) -> tuple[Notes, Questions]:
    terms = int(rng.integers(2, min(count, 6) + 1))
    boxes = _keys(count // terms, rng)
    amounts = rng.integers(1, 10, (terms, len(boxes)))
    notes = [[f"box {box} gets {amount}" for box, amount in zip(boxes, row, strict=True)] for row in amounts]
    return notes, [(f"box {box}?", str(total)) for box, total in zip(boxes, amounts.sum(axis=0), strict=True)]


def _recalls(length: int) -> int:
    return min(length // TOKENS_PER_RECALL, MOST_RECALLS)


SCATTERED: dict[str, Callable[[int, np.random.Generator], tuple[Notes, Questions]]] = {
    "needles": _needles,
    "chains": _chains,
    "sums": _sums,
}


class Tasks:
    def __init__(self, store: TokenStore, split: Split = "train") -> None:
        self.text, self.vocabulary, self.held_out = store.split_tokens(split), store.vocabulary, split == "held_out"
        self._spell_word = lru_cache(maxsize=None)(self.vocabulary.spell)
        self._line_break = self.vocabulary.spell("\n")[0]
        data, edges = flatten(self.vocabulary.pieces)
        first = data.take(edges[:-1], mode="clip")
        # How well a note goes before each token: best at a line's end, and never inside a character.
        self._fitness = 2 * (first == 10) + (first == 32) - (first & 0xC0 == 0x80)

    def sample(self, task: str, length: int, rng: np.random.Generator) -> Sample:
        count = min(max(length // TOKENS_PER_NOTE, 2), MOST_HELD_OUT_NOTES if self.held_out else MOST_NOTES)
        if task == "recall":
            return self._recall(length, rng)
        if task == "reorder":
            return self._reorder(min(max(count // 4, 3), 64), length, rng)
        groups, questions = SCATTERED[task](count, rng)
        written, size = [note for group in groups for note in group], len(groups[0])
        order = np.concatenate([start + rng.permutation(size) for start in range(0, len(written), size)])
        notes, asked = [self._spell(f"\n[{written[i]}]\n") for i in order], rng.permutation(len(questions))
        ending, answers = self._ask([questions[i] for i in asked], length)
        body, starts = self._weave(np.concatenate(notes), np.array(list(map(len, notes))), length - len(ending), rng)
        first_notes = np.unique(order % len(questions), return_index=True)[1]
        return self._document([body, ending], answers, starts[first_notes[asked]])

    def _recall(self, length: int, rng: np.random.Generator) -> Sample:
        """A long training row opens with a short quiz of its own, so that questions do not only come late."""
        keys, opening = rng.choice(26**3, (2, _recalls(length)), replace=False), []
        if not self.held_out and length >= 4 * SHORTEST_TASK:
            short = SHORTEST_TASK << int(rng.integers((length // (4 * SHORTEST_TASK)).bit_length()))
            opening = self._quiz(keys[1], short, rng)[0]
        before = sum(map(len, opening))
        pieces, answers, evidence = self._quiz(keys[0], length - before, rng)
        return self._document([*opening, *pieces], before + answers, before + evidence)

    def _quiz(self, keys: np.ndarray, length: int, rng: np.random.Generator) -> tuple[list, np.ndarray, np.ndarray]:
        """Made as one array, since a small model on a GPU takes ten thousand short rows a second."""
        letters, form = self._recall_tokens
        # Training trades up to 7/8 of the notes for repeated questions. Learning starts on those easy rows.
        count = _recalls(length) if self.held_out else max(_recalls(length) >> int(rng.integers(4)), 1)
        notes, key, value = np.tile(form, (count, 1)), slice(2, 5), slice(6, 9)
        notes[:, key] = letters[26 + keys[:count, None] // [26**2, 26, 1] % 26]
        notes[:, value] = letters[rng.integers(26, size=(count, 3))]
        asked, again = rng.permutation(count), rng.integers(count, size=2 * (_recalls(length) - count))
        questions = notes[np.concatenate([asked, again]), :-1]
        body, starts = self._weave(notes.ravel(), np.full(count, len(form)), length - questions.size, rng)
        answers = 1 + len(body) + questions.shape[1] * np.arange(count)[:, None] + [key.stop, value.stop]
        return [body, questions.ravel()], answers, starts[asked]

    @cached_property
    def _recall_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        """The alphabet and a note, with a token for each character."""
        tokens = np.concatenate([self._spell_word(character) for character in f"{ascii_letters}\n[KEY val]\n"])
        return tokens[: len(ascii_letters)], tokens[len(ascii_letters) :]

    def _weave(
        self, notes: np.ndarray, sizes: np.ndarray, stop: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Positions 1 to `stop` of a sample: text with these notes spread evenly over it. And where each starts."""
        text = self._draw(stop - 1 - len(notes), rng)
        spread = (np.arange(len(sizes)) + rng.random(len(sizes))) * len(text) / len(sizes)
        places = self._nudged(text, spread.astype(np.int64))
        return np.insert(text, places.repeat(sizes), notes), 1 + places + sizes.cumsum() - sizes

    def _reorder(self, count: int, length: int, rng: np.random.Generator) -> Sample:
        """Each part ends with the opening of the next, so the order is certain even where documents change."""
        names = _keys(count, rng)
        headings = [self._spell(f"\n[part {name}]\n") for name in names]
        ending, answers = self._ask([("order?", " ".join(names))], length)
        room = length - 1 - len(ending) - sum(map(len, headings))
        overlap = min(room // (4 * count), 48)
        text = self._draw(room - overlap * (count - 1), rng)
        edges = np.arange(count + 1) * len(text) // count
        if overlap > NUDGE:
            edges[1:-1] = self._nudged(text, edges[1:-1])
        parts = [(headings[i], text[edges[i] : edges[i + 1] + overlap]) for i in rng.permutation(count)]
        return self._document([*(piece for part in parts for piece in part), ending], answers, np.array([1]))

    def _ask(self, questions: Questions, length: int) -> tuple[list[int], np.ndarray]:
        """The tokens that end the sample, and where the answers will be."""
        pieces = [self._spell(text) for question, answer in questions for text in (f"\n[{question}", f" {answer}", "]")]
        edges = bounds(np.array([len(piece) for piece in pieces]))
        edges += length - edges[-1]
        return [token for piece in pieces for token in piece], np.stack([edges[1::3], edges[2::3]], axis=1)

    def _spell(self, text: str) -> list[int]:
        """Digit by digit, so that a number has the same tokens wherever it stands."""
        return [token for word in re.split(r"(\d)", text) for token in self._spell_word(word)]

    def _draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Running text from a random place, with a line break where one document follows another."""
        start = int(rng.integers(len(self.text)))
        start += int(self._fitness[self.text[start : start + NUDGE]].argmax())
        text = self.text[start : start + count]
        text = np.concatenate([text, np.resize(self.text[: count - len(text)], count - len(text))])
        text[text == self.vocabulary.end_of_text] = self._line_break
        return text

    def _nudged(self, text: np.ndarray, places: np.ndarray) -> np.ndarray:
        nearby = text.take(places[:, None] + np.arange(min(NUDGE, len(text) // (4 * len(places)) + 1)), mode="clip")
        return np.sort(places + self._fitness[nearby].argmax(axis=1))

    def _document(self, pieces: list, answers: np.ndarray, evidence: np.ndarray) -> Sample:
        end = [self.vocabulary.end_of_text]
        return Sample(np.concatenate([end, *pieces, end], dtype=np.int32, casting="unsafe"), answers, evidence)
