"""Accuracy on synthetic tasks written into held-out text, by how deep in the row the evidence lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.data import Batch
from k3train.data.arrays import bounds
from k3train.data.batch import Row, collate
from k3train.data.synthetic import Sample, Tasks
from k3train.evaluate.scoring import scored
from k3train.evaluate.trained import Trained

HELD_OUT_STREAM = 2  # the last word of a row's seed, which no training row has


class Answers(NamedTuple):
    """Each is [depths]."""

    asked: np.ndarray
    right: np.ndarray


def retrieval(trained: Trained, tasks: Tasks, task: str, length: int, tokens: int, depths: int) -> Answers:
    """An answer is right if each of its tokens is the likeliest, which is when greedy decoding would write it.

    Depth runs from the start of the row to its first question.
    """
    samples: list[Sample] = []

    def read(rows: Sequence[int]) -> Batch:
        samples[:] = [
            tasks.sample(task, length, np.random.default_rng([length, 0, row, HELD_OUT_STREAM])) for row in rows
        ]
        whole = np.array([0]), np.array([length])
        return collate([Row(sample.tokens, *whole) for sample in samples], length, tasks.vocabulary.token_bytes)

    totals = np.zeros((2, depths), np.int64)
    for part in scored(trained, read, max(tokens // length, 1), length):
        for sample, correct in zip(samples, part.correct, strict=True):
            starts, stops = sample.answers.T - 1  # a token is predicted at the position before it
            mistakes = bounds(~correct)
            depth = sample.evidence * depths // starts[0]
            totals += [np.bincount(x, minlength=depths) for x in (depth, depth[mistakes[starts] == mistakes[stops]])]
    return Answers(*totals)
