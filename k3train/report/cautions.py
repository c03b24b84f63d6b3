"""The reasons to doubt a variant's law, each in a sentence."""

from collections.abc import Iterator

import numpy as np

from k3train.fitting.fitted import Fitted
from k3train.fitting.points import off
from k3train.fitting.study import Variant
from k3train.plots import scientific, short

MOST_NAMES = 12


def cautions(variant: Variant) -> Iterator[str]:
    if variant.refusal:
        yield f"No law: {variant.refusal}."
    if misfit := variant.misfit:
        yield (
            f"The law does not describe these points: the gain from size changes with the length of the run "
            f"(p = {misfit.chance:.1g}). A term for that moves the loss at {short(misfit.params)} params and "
            f"{short(misfit.tokens)} tokens by {misfit.shift:+.1%}, which no interval allows for. "
            "Train the larger sizes for longer before you trust a forecast."
        )
    for search in variant.searches:
        if search.best in (min(search.losses), max(search.losses)):
            run = f"{short(search.params)} params and {short(search.tokens)} tokens"
            yield f"At {run}, the best {search.setting} ({search.best:g}) is at the edge of the grid: search beyond it."
    for edge in ("smallest", "largest"):
        if budgets := [scientific(curve.flops) for curve in variant.curves if curve.edge == edge]:
            yield f"At {some(budgets)} FLOPs the {edge} size did best: the optimum is at the edge of the grid."
    if variant.with_outliers:
        constants = ", ".join(f"{name} {value:.5g}" for name, value in variant.with_outliers._asdict().items())
        yield f"With the outliers that were left out, as under outliers=keep, the law has {constants}."
    if variant.suspects:
        suspects = [f"{name} ({off(ratio)} the law)" for name, ratio in variant.suspects]
        yield f"Outliers that were kept: {some(suspects)}. leave_out= removes a run."
    if missed := [run for run in variant.held_out if not run.forecast.holds(run.loss)]:
        yield (
            f"{len(missed)} of {len(variant.held_out)} held-out runs fell outside their 95% intervals. "
            "Where many do, the law bends and its intervals for larger runs are too narrow."
        )
    if variant.fit:
        yield from _law_cautions(variant.fit, bool(variant.held_out))


def _law_cautions(fit: Fitted, checked: bool) -> Iterator[str]:
    points, constants = fit.points, fit.constants()
    if not checked:
        yield "No held-out check: the runs below the largest budget cannot determine the law alone."
    for exponent, name in (("alpha", "params"), ("beta", "tokens")):
        if constants[exponent].high > 3 * constants[exponent].low:
            yield f"{exponent} is barely determined: widen the range of {name}."
    if fit.law.E < 1e-6:
        yield "E is at its bound of 0: these runs show no floor yet, so forecasts far beyond them will be too low."
    best, tried = fit.best(float(np.median(points.flops))), points.tokens / points.params
    if not tried.min() <= (ratio := best.tokens.value / best.params.value) <= tried.max():
        yield (
            f"The law's optimum, {short(ratio)} tokens a parameter, is beyond the edge of the grid "
            f"({short(tried.min())} to {short(tried.max())}), so best sizes and multipliers are extrapolated."
        )
    if (error := abs(fit.flops(points.params, points.tokens) / points.flops - 1).max()) > 0.1:
        yield f"FLOPs a token are up to {error:.0%} from a power of params, and so are the budgets given here."


def some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + f" and {len(names) - MOST_NAMES} more" * (len(names) > MOST_NAMES)
