"""The global batch of any step, as a pure function of store, curriculum and seed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from k3train.data.batch import Batch, Row, collate
from k3train.data.blocks import StageRows
from k3train.data.config import Stage
from k3train.data.curriculum import Curriculum
from k3train.data.mixture import pool_shares
from k3train.data.pools import make_pools
from k3train.data.store import TokenStore
from k3train.data.synthetic import Tasks

SYNTHETIC_STREAM = 1


def synthetic_rows(stage: Stage, rows: int) -> int:
    """How many of a stage's first `rows` rows are synthetic. They are spaced evenly."""
    return rows * round(stage.synthetic * 10**9) // 10**9


def packed_rows(stage: Stage, steps: int) -> int:
    """The rows of a stage's first steps that come from the store."""
    return steps * stage.rows - synthetic_rows(stage, steps * stage.rows)


class Origin(NamedTuple):
    """Where the streams stood after this step, when the stage under way was changed. Later steps read on from there."""

    step: int
    places: list[int]


class Loader:
    def __init__(self, store: TokenStore, curriculum: Curriculum, seed: int, origin: Origin | None = None) -> None:
        self.store, self.curriculum, self.seed = store, curriculum, seed % 2**64  # NumPy takes no negative seed
        self.pools = make_pools(store, curriculum, self.seed)
        self.shares = [pool_shares(self.pools, curriculum, index) for index in range(len(curriculum.stages))]
        self.origin = origin or Origin(0, [0] * len(self.pools))
        self._stages: dict[int, StageRows] = {}
        if any(stage.synthetic for stage in curriculum.stages):
            self._tasks = Tasks(store)

    def batch(self, step: int, rows: Sequence[int]) -> Batch:
        """These rows of the step's global batch. A row past the stage's `rows` is all padding."""
        index = self.curriculum.stage_index(step)
        stage = self.curriculum.stages[index]
        before = (step - 1 - self.curriculum.steps_before[index]) * stage.rows
        chosen = [self._row(index, before + row) if row < stage.rows else None for row in rows]
        return collate(chosen, stage.length, self.store.vocabulary.token_bytes)

    def origin_after(self, step: int) -> Origin:
        """For a changed curriculum to go on from. It repeats nothing, and passes over the rest of this step's block."""
        index = self.curriculum.stage_index(step)
        rows = packed_rows(self.curriculum.stages[index], step - self.curriculum.steps_before[index])
        return Origin(step, self._stage_rows(index).beyond(rows - self._before_origin(index)).tolist())

    def _row(self, index: int, row: int) -> Row:
        stage = self.curriculum.stages[index]
        made_up = synthetic_rows(stage, row)
        if synthetic_rows(stage, row + 1) == made_up:
            pieces = self._stage_rows(index).row(row - made_up - self._before_origin(index))
            return Row(self.store.tokens, *pieces, self.store.media)
        rng = np.random.default_rng([self.seed, index, row, SYNTHETIC_STREAM])
        sample = self._tasks.sample(stage.tasks[made_up % len(stage.tasks)], stage.length, rng)
        return Row(sample.tokens, np.array([0]), np.array([stage.length]))

    def _before_origin(self, index: int) -> int:
        return packed_rows(
            self.curriculum.stages[index], max(self.origin.step - self.curriculum.steps_before[index], 0)
        )

    def _stage_rows(self, index: int) -> StageRows:
        if index not in self._stages:
            stage, first = self.curriculum.stages[index], self.curriculum.steps_before[index] < max(self.origin.step, 1)
            start = np.array(self.origin.places, np.int64) if first else self._stage_rows(index - 1).end
            rows, seed = packed_rows(stage, stage.steps) - self._before_origin(index), [self.seed, index]
            self._stages[index] = StageRows(
                self.pools, self.shares[index], start, rows, stage.length, seed, self.store.media
            )
        return self._stages[index]
