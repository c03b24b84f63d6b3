"""IsoFLOP curves: a parabola through each budget's losses, and a power law through the minima. No law is assumed."""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import stdtrit

from k3train.fitting.fitted import Estimate
from k3train.fitting.law import Array
from k3train.fitting.points import Points

SAME_BUDGET = 1.1


class Curve(NamedTuple):
    flops: float
    points: Points
    parabola: Polynomial  # the loss, from log params
    minimum: float | None  # in params; None unless it lies between the sizes that were tried
    edge: str  # "smallest" or "largest", if that size did best

    def loss(self, params: Array | float) -> Array:
        return np.asarray(self.parabola(np.log(params)))


def curves(points: Points) -> list[Curve]:
    found = []
    budgets = points.budget if points.budget.any() else _shared_budgets(points.flops)
    for flops in np.unique(budgets[budgets > 0]):
        curve = points.where(budgets == flops)
        if len(np.unique(x := np.log(curve.params))) < 3 or np.ptp(x) < np.log(1.5):
            continue
        parabola = Polynomial.fit(x, curve.loss, 2)
        turns: Array | list[float] = parabola.deriv().roots() if parabola.coef[2] > 0 else []
        minimum = next((float(np.exp(turn)) for turn in turns if x.min() < turn < x.max()), None)
        lowest = x[curve.loss.argmin()] if minimum else min(x.min(), x.max(), key=parabola)
        edge = {x.min(): "smallest", x.max(): "largest"}.get(lowest, "")
        found.append(Curve(float(flops), curve, parabola, minimum, edge))
    return found


def size_exponent(found: list[Curve]) -> Estimate | None:
    """The power of the budget that the minima follow, if there are three."""
    minima = np.log([(curve.flops, curve.minimum) for curve in found if curve.minimum])
    if len(minima) < 3:
        return None
    (slope, _), covariance = np.polyfit(minima[:, 0], minima[:, 1], 1, cov=True)
    margin = stdtrit(len(minima) - 2, 0.975) * covariance[0, 0] ** 0.5
    return Estimate(float(slope), float(slope - margin), float(slope + margin))


def _shared_budgets(flops: Array) -> Array:
    """Each point's budget, or 0. The most crowded come first, and thin ones are taken for chance."""
    budgets, most = np.zeros_like(flops), 0
    while len(free := np.sort(flops[budgets == 0])):
        crowds = np.searchsorted(free, free * SAME_BUDGET, "right") - np.arange(len(free))
        most, least = max(most, int(crowds.max())), free[crowds.argmax()]
        if crowds.max() < max(3, most / 3):
            break
        members = (budgets == 0) & (flops >= least) & (flops <= least * SAME_BUDGET)
        budgets[members] = np.median(flops[members])
    return budgets
