"""Finds the searches in a table: runs of one size and length at several learning rates or batches."""

import math
from statistics import median
from typing import NamedTuple

from k3train.fitting.points import grouped, rivals
from k3train.fitting.table import SEARCHED, Run


class Search(NamedTuple):
    setting: str
    params: float
    tokens: float
    losses: dict[float, float]  # by value, in order, with the other setting at its best; infinite where all diverged

    @property
    def best(self) -> float:
        return min(self.losses, key=self.losses.__getitem__)


def searches(runs: list[Run]) -> list[Search]:
    groups = rivals(run for run in runs if not run.left_out or run.left_out.startswith("diverged"))
    found = [_search(group, setting) for setting in SEARCHED for group in groups]
    return [search for search in found if len(search.losses) > 1 and search.losses[search.best] < math.inf]


def _search(runs: list[Run], setting: str) -> Search:
    losses: dict[float, float] = {}
    for seeds in grouped(runs, lambda run: run.setting).values():
        if value := seeds[0].searched.get(setting):
            loss = median(math.inf if run.left_out else run.loss for run in seeds)
            losses[value] = min(loss, losses.get(value, math.inf))
    return Search(setting, runs[0].params, runs[0].tokens, dict(sorted(losses.items())))
