"""The stages of a run, laid out on its steps. Steps count from 1."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from k3train.data.config import Stage


class Curriculum:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = tuple(stages)
        self.steps_before = [0, *accumulate(stage.steps for stage in stages)]
        self.steps = self.steps_before[-1]
        self.tokens = self.tokens_through(self.steps)

    def stage_index(self, step: int) -> int:
        if not 1 <= step <= self.steps:
            raise IndexError(f"step {step} is outside 1..{self.steps}")
        return bisect_left(self.steps_before, step) - 1

    def tokens_through(self, step: int) -> int:
        """Positions, padding included, in steps 1 to `step`."""
        return sum(
            stage.batch * min(max(step - before, 0), stage.steps)
            for stage, before in zip(self.stages, self.steps_before, strict=False)
        )

    def previous_length(self, index: int) -> int:
        """Documents longer than this need stage `index`: the longest shorter stage, or else half its length."""
        length = self.stages[index].length
        return max((stage.length for stage in self.stages if stage.length < length), default=length // 2)
