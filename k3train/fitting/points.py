"""Chooses the points that a law is fitted to, and records in each run that it leaves out why."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from k3train.fitting.law import CONSTANTS, Array, Solver
from k3train.fitting.table import SEARCHED, Run

FEWEST = 8  # five constants, and three points to show the noise
DIVERGED = 1.25  # times the loss of smaller, shorter runs
SAME_LENGTH = 1.1  # another batch rounds a run's tokens another way
OUTLIER = 0.05  # of a run's loss


class Points(NamedTuple):
    """Each field is [P]. Runs of one size and length make one point, since they share the law's error there."""

    params: Array
    tokens: Array
    loss: Array
    flops: Array
    budget: Array
    seed_variance: Array  # of the log losses that were averaged

    def where(self, chosen: Array) -> "Points":
        return Points(*(column[chosen] for column in self))


def grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups


def repeats(runs: list[Run]) -> list[list[Run]]:
    """The runs of each point, in an order that does not depend on the table's."""
    groups = grouped((run for run in runs if not run.left_out), lambda run: (run.params, run.tokens))
    return [groups[key] for key in sorted(groups)]


def rivals(runs: Iterable[Run]) -> list[list[Run]]:
    """Runs of one size and nearly one length, among which a search chooses."""
    groups: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: (run.params, run.tokens)):
        if not groups or run.params != groups[-1][0].params or run.tokens > SAME_LENGTH * groups[-1][0].tokens:
            groups.append([])
        groups[-1].append(run)
    return groups


def points_of(runs: list[Run]) -> Points:
    def point(same: list[Run]) -> list[float]:
        run, losses = same[0], [run.loss for run in same]
        return [run.params, run.tokens, fmean(losses), run.flops, run.budget, np.log(losses).var()]

    return Points(*np.reshape([point(same) for same in repeats(runs)], (-1, len(Points._fields))).T)


def obstacle(params: Array, tokens: Array) -> str:
    """Why these points cannot determine the law, whatever their losses."""
    if len(params) < FEWEST:
        return f"the law needs {FEWEST} distinct pairs of params and tokens, not {len(params)}"
    logs = np.log([params, tokens])
    for name, values in zip(("params", "tokens"), logs, strict=True):
        if np.ptp(values) < np.log(2) or not np.any((values > values.min() + 0.1) & (values < values.max() - 0.1)):
            return f"{name} must take at least three clearly different values, spanning a factor of 2"
    if np.linalg.eigvalsh(np.cov(logs))[0] < 0.07**2:
        return "tokens follow from params, as at one budget or one ratio, so train each size for several lengths"
    return ""


def leave_out_beaten(runs: list[Run]) -> None:
    """A law describes tuned runs, so only the best learning rate and batch at each point count."""
    for same in rivals(run for run in runs if not run.left_out):
        settings = grouped(same, lambda run: run.setting).values()
        for beaten in sorted(settings, key=lambda seeds: median(run.loss for run in seeds))[1:]:
            for run in beaten:
                run.left_out = f"another {' or '.join(filter(run.cells.get, SEARCHED)) or 'setting'} did better"


def leave_out_diverged(runs: list[Run], keep: list[str]) -> None:
    """Under any law, a run does no worse than those that are neither larger nor longer."""
    live = [run for run in runs if not run.left_out]
    params, tokens, loss = np.reshape([[run.params, run.tokens, run.loss] for run in live], (-1, 3)).T
    for run in live:
        lesser = loss[(params <= run.params) & (tokens <= run.tokens)]
        if len(lesser) > 2 and (ratio := run.loss / np.median(lesser)) > DIVERGED and not run.among(keep):
            run.left_out = f"diverged: {ratio:.2f} times the median loss of runs no larger and no longer"


def outliers(runs: list[Run]) -> list[tuple[list[Run], float, bool]]:
    """The points that noise does not explain, worst first: their runs, their loss over that of the law fitted
    without them, and whether that miss is large enough to leave them out."""
    points, groups = points_of(runs), repeats(runs)
    count, solver = len(groups), Solver(points.params, points.tokens)
    law = solver.fit(points.loss)
    # A point in a corner pulls the law to itself, and without it the law must reach far. Both go with its leverage.
    reach = np.maximum(1 - np.square(solver.basis(law)).sum(1), 1e-6) ** -0.5
    suspects = np.argsort(-(abs(np.log(points.loss / law.loss(points.params, points.tokens))) + 1e-3) * reach**2)[:64]
    others = solver.refit(law, points.loss, np.arange(count) != suspects[:, None])
    ratios = points.loss[:, None] / others.loss(points.params[:, None], points.tokens[:, None])  # [P, suspects]
    # The fit passes through five points, so their misses say nothing of the noise.
    chance = max(5.0, stdtrit(count - 1 - CONSTANTS, 1 - 0.025 / count))
    found = []
    for index, ratio in zip(suspects, ratios.T, strict=True):
        misses = abs(np.log(ratio))
        noise = max(1.4826 * np.median(np.sort(np.delete(misses, index))[CONSTANTS:]), 1e-3)
        if (deviations := misses[index] / reach[index] / noise) > chance:
            large = abs(1 - 1 / ratio[index]) / reach[index] > OUTLIER
            found.append((deviations, groups[index], float(ratio[index]), bool(large)))
    return [entry[1:] for entry in sorted(found, key=lambda entry: -entry[0])]


def leave_out_outliers(runs: list[Run], keep: list[str]) -> None:
    """The worst first, refitting as they go, since one outlier can make sound runs look wrong. At most a fifth go."""
    count = len(repeats(runs))
    at_once = 1 + count // 300
    for _ in range(count // 5 // at_once):
        worst = [found for found in outliers(runs) if found[2] and not any(run.among(keep) for run in found[0])]
        gone = [(run, ratio) for same, ratio, _ in worst[:at_once] for run in same]
        rest = points_of([run for run in runs if all(run is not other for other, _ in gone)])
        if not gone or obstacle(rest.params, rest.tokens):
            return
        for run, ratio in gone:
            run.left_out = f"outlier: {off(ratio)} the law of the other runs"


def off(ratio: float) -> str:
    return f"{abs(ratio - 1):.1%} {'above' if ratio > 1 else 'below'}"
