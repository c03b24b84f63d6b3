"""The law loss = E + A / params^alpha + B / tokens^beta, and its fit by a Huber loss on the logarithm of the loss.

P points. F fits: a bootstrap needs a thousand, so the solver takes them all at once.
"""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DELTA = 1e-3  # where the Huber loss turns from square to absolute
CONSTANTS = 5
# The solver's coordinates: E, the logarithms of the two terms at the middle of the grid, log alpha and log beta.
LOWEST = np.array([0, -20, -20, np.log(0.01), np.log(0.01)])
HIGHEST = np.array([np.inf, 20, 20, np.log(3), np.log(3)])


class Law(NamedTuple):
    """One law, or F of them with each constant an array [F]."""

    E: Any
    A: Any
    B: Any
    alpha: Any
    beta: Any

    def loss(self, params: Any, tokens: Any) -> Array:
        return self.E + self.A * params**-self.alpha + self.B * tokens**-self.beta


class Solver:
    """Fits laws to losses measured at these points."""

    def __init__(self, params: Array, tokens: Array) -> None:
        logs = np.log([params, tokens])
        self.middle = logs.mean(1)
        self.x = logs - self.middle[:, None]  # [2, P]

    def fit(self, loss: Array) -> Law:
        """The best of many starts, since the objective has local minima."""
        guesses = product((0.1, 0.7), (0.15, 0.4, 1.0), (0.15, 0.4, 1.0))
        starts = [[floor * loss.min(), *np.log([(loss.mean() - floor * loss.min()) / 2] * 2 + rest)]
                  for floor, *rest in guesses]  # fmt: skip
        found, cost = self._descend(np.array(starts), np.log(loss), 1.0, 1e-5)
        return self._law(self._descend(found[[cost.argmin()]], np.log(loss), 1.0, 1e-13)[0][0])

    def refit(self, near: Law, loss: Array, weight: Any = 1.0) -> Law:
        """F laws, for losses or weights of shape [F, P]."""
        starts = np.tile(self._coordinates(near), (np.broadcast(loss, weight).shape[0], 1))
        return self._law(self._descend(starts, np.log(loss), weight, 1e-5)[0].T)

    def basis(self, law: Law) -> Array:
        """[P, 5], orthonormal: the ways in which small changes to the law can move the log losses."""
        return np.linalg.qr(self._predict(self._coordinates(law)[None])[1][0].T).Q

    def _law(self, theta: Array) -> Law:
        exponents = np.exp(theta[3:])
        return Law(theta[0], *np.exp(theta[1:3] + (exponents.T * self.middle).T), *exponents)

    def _coordinates(self, law: Law) -> Array:
        return np.array([law.E, *(np.log([law.A, law.B]) - self.middle * law[3:]), *np.log(law[3:])])

    def _predict(self, theta: Array) -> tuple[Array, Array]:
        """For coordinates [F, 5], the log losses [F, P] and their derivatives [F, 5, P]."""
        powers = -np.exp(theta[:, 3:, None]) * self.x
        terms = np.exp(theta[:, 1:3, None] + powers)
        loss = theta[:, :1, None] + terms.sum(1, keepdims=True)
        return np.log(loss[:, 0]), np.concatenate([np.ones_like(loss), terms, terms * powers], 1) / loss

    def _descend(self, theta: Array, target: Array, weight: Any, tolerance: float) -> tuple[Array, Array]:
        """Levenberg-Marquardt on reweighted squares, within the bounds. Returns the coordinates and their costs."""
        target, weight = (np.broadcast_to(array, (len(theta), self.x.shape[1])) for array in (target, weight))
        cost = _huber(self._predict(theta)[0] - target, weight)
        damping, live = np.full(len(theta), 1e-3), np.arange(len(theta))
        for _ in range(1000):
            now = theta[live]
            predicted, slopes = self._predict(now)
            misses = predicted - target[live]
            pulls = slopes * (weight[live] * DELTA / np.maximum(abs(misses), DELTA))[:, None]
            gradient = (pulls @ misses[..., None])[..., 0]
            free = ~(((now <= LOWEST) & (gradient > 0)) | ((now >= HIGHEST) & (gradient < 0)))
            curvature = pulls @ slopes.mT * (free[:, None] & free[..., None])
            curvature += np.eye(CONSTANTS) * (damping[live, None, None] * curvature + 1e-12)
            step = np.linalg.solve(curvature, (gradient * free)[..., None])[..., 0]
            trial = np.clip(now - step, LOWEST, HIGHEST)
            gain = cost[live] - _huber(self._predict(trial)[0] - target[live], weight[live])
            better = gain > 0
            theta[live[better]], cost[live[better]] = trial[better], (cost[live] - gain)[better]
            damping[live] *= np.where(better, 0.2, 8)
            settled = np.where(better, (gain < tolerance * cost[live]) & (damping[live] < 1e-6), damping[live] > 1e4)
            if not len(live := live[~settled]):
                break
        return theta, cost


def _huber(misses: Array, weight: Array) -> Array:
    inside = np.minimum(abs(misses), DELTA)
    return (weight * inside * (abs(misses) - inside / 2)).sum(-1)
