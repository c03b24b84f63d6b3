"""A test of the law's form. Intervals cover noise alone, so they cannot show that the law itself is wrong.

The law takes the gain from size to be the same at every length. Where short runs are too short to gain from it, the
law concludes that size has stopped helping, and its misses follow log params x log tokens.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from k3train.fitting.fitted import Fitted
from k3train.fitting.law import CONSTANTS, Solver

CHANCE = 0.05
LEAST_SHIFT = 0.02  # with hundreds of points, even a harmless pattern is no chance


class Misfit(NamedTuple):
    chance: float  # that noise would leave as strong a pattern
    params: float  # the largest
    tokens: float  # the most
    shift: float  # of the loss there, as a share, once the law has a term for the pattern


def misfit(fit: Fitted) -> Misfit | None:
    """Student's t test of that one further term."""
    points = fit.points
    solver, corner = Solver(points.params, points.tokens), (float(points.params.max()), float(points.tokens.max()))
    term, basis = solver.x.prod(0), solver.basis(fit.law)
    both = np.array([term, np.log(points.loss / fit.law.loss(points.params, points.tokens))])
    pattern, misses = both - both @ basis @ basis.T  # what no change of the five constants could make
    strength, spare = pattern @ misses / (pattern @ pattern), len(misses) - CONSTANTS - 1
    error = np.linalg.norm(misses - strength * pattern) / np.linalg.norm(pattern) / spare**0.5
    chance = 2 * stdtr(spare, -abs(strength) / max(error, 1e-12))
    rest = solver.fit(points.loss / np.exp(strength * term))
    shift = rest.loss(*corner) * np.exp(strength * solver.x.max(1).prod()) / fit.law.loss(*corner) - 1
    return Misfit(float(chance), *corner, float(shift)) if chance < CHANCE and abs(shift) > LEAST_SHIFT else None
