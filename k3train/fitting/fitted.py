"""A fitted law with its bootstrap, and what follows from it: forecasts, the best run for a budget, and its inverse."""

from typing import Any, NamedTuple

import numpy as np

from k3train.fitting.law import CONSTANTS, Array, Law, Solver
from k3train.fitting.points import Points

MANY = 40  # points, from which whole points are resampled
AT_ONCE = 100_000  # fits times points


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Array) -> "Estimate":
        """From the value under the fitted law, followed by those under the bootstrap's laws."""
        low, high = np.percentile(values[1:], [2.5, 97.5], method="nearest")
        return cls(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))

    def holds(self, value: float) -> bool:
        return bool(self.low <= value <= self.high)


class Best(NamedTuple):
    flops: float
    params: Estimate
    tokens: Estimate
    loss: Estimate


class Fitted:
    """`laws` holds the fitted law, then `draws` laws fitted to tables that might as well have been measured."""

    def __init__(self, points: Points, draws: int, seed: int = 0) -> None:
        self.points, random = points, np.random.default_rng(seed)
        solver = Solver(points.params, points.tokens)
        self.law = Law(*map(float, solver.fit(points.loss)))
        fitted, count = self.law.loss(points.params, points.tokens), len(points.loss)
        # A fit absorbs part of each point's noise. Least squares absorbs a known part, which is put back.
        misses, basis = np.log(points.loss / fitted), solver.basis(self.law)
        noise = (misses - basis @ (misses @ basis)) / np.maximum(1 - np.square(basis).sum(1), 1e-3) ** 0.5
        # Few points leave the size of the noise itself in doubt, as in Student's t.
        doubt = ((count - CONSTANTS) / random.chisquare(count - CONSTANTS, draws)) ** 0.5
        laws = [np.array(self.law)[:, None]]
        for scale in np.array_split(doubt[:, None], 1 + draws * count // AT_ONCE):
            if count >= MANY:
                weight = random.multinomial(count, np.full(count, 1 / count), len(scale))
                laws.append(np.array(solver.refit(self.law, points.loss, weight)))
            else:  # a resample of so few would often lack a whole size, so the grid stays and the noise is redrawn
                shape = (len(scale), count)
                drawn = np.where(random.random(shape) < 0.5, noise, random.choice(noise, shape))
                loss = fitted * np.exp(drawn * random.choice([-1, 1], shape) * scale)
                laws.append(np.array(solver.refit(self.law, loss)))
        self.laws = Law(*np.concatenate(laws, 1))
        self.noise = float(np.mean(noise**2 + points.seed_variance) ** 0.5)  # of one run's log loss
        self.luck = np.exp([0, *self.noise * doubt * random.normal(size=draws)])
        # FLOPs a token = cost x params^growth. That is 6 x params, unless the table has its own count.
        self.growth, log_cost = np.polyfit(np.log(points.params), np.log(points.flops / points.tokens), 1)
        self.cost = np.exp(log_cost)

    def constants(self) -> dict[str, Estimate]:
        return {name: Estimate.of(values) for name, values in self.laws._asdict().items()}

    def flops(self, params: Any, tokens: Any) -> Any:
        return self.cost * params**self.growth * tokens

    def forecast(self, params: Any, tokens: Any) -> Estimate:
        """The loss of one new run. Its interval holds that run's own noise as well as the law's error."""
        return Estimate.of(self.laws.loss(params, tokens) * self.luck)

    def best(self, flops: float) -> Best:
        params, tokens = self.optimum(flops)
        return Best(flops, Estimate.of(params), Estimate.of(tokens), self.forecast(params, tokens))

    def covers(self, flops: float) -> bool:
        """Whether this budget and its best size and length lie among those that were tried, give or take a tenth."""
        params, tokens = self.optimum(flops)
        wanted = ((flops, self.points.flops), (params[0], self.points.params), (tokens[0], self.points.tokens))
        return all(tried.min() / 1.1 <= value <= 1.1 * tried.max() for value, tried in wanted)

    def size_exponent(self) -> Array:
        """Under each law, the best size grows as this power of the budget."""
        return self.laws.beta / (self.laws.alpha + self.growth * self.laws.beta)

    def frontier(self, flops: float) -> Array:
        """Under each law, the least loss that this budget can buy."""
        return self.laws.loss(*self.optimum(flops))

    def flops_for(self, loss: Array | float) -> Array:
        """Under each law, the least budget that reaches this loss: infinite below E."""
        known = float(self.points.flops.max())
        with np.errstate(divide="ignore", over="ignore"):
            excess = (self.frontier(known) - self.laws.E) / np.maximum(loss - self.laws.E, 0)
            return known * excess ** (1 / (self.laws.alpha * self.size_exponent()))

    def multiplier(self, baseline: "Fitted", flops: float) -> Array:
        """Under each pair of laws, how many times fewer FLOPs reach the loss that these buy the baseline."""
        return flops / np.maximum(self.flops_for(baseline.frontier(flops)), 1)

    def optimum(self, flops: float) -> tuple[Array, Array]:
        """Under each law, the params and tokens that spend this budget best."""
        _, A, B, alpha, beta = self.laws
        balance = np.log(alpha * A / (self.growth * beta * B)) / beta
        params = np.exp(np.clip((balance + np.log(flops / self.cost)) * self.size_exponent(), -100, 100))
        return params, flops / self.flops(params, 1)
