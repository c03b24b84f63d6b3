"""Tables drawn from known laws, and how often the fit's intervals hold the truth.

python -m tests.scaling.planted 200
"""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from k3train.fitting.config import FitConfig
from k3train.fitting.law import Law
from k3train.fitting.study import analyse

LAW = Law(0.7, 30.0, 200.0, 0.33, 0.35)


def isoflop_grid(sizes, budgets):
    params = np.tile(np.geomspace(3e5, 5e6, sizes).round(), budgets)
    return params, (np.repeat(np.geomspace(4e13, 1.2e15, budgets), sizes) / 6 / params).round()


def rows_of(law, grid, noise=0.0, gain=1.0, **columns):
    """`gain` times fewer FLOPs, at any loss, do what they would under `law`."""
    params, tokens = grid
    loss = law.loss(params * gain**0.5, tokens * gain**0.5) * np.exp(noise)
    return [{"params": p, "tokens": t, "loss": x} | columns for p, t, x in zip(params, tokens, loss, strict=True)]


def save(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, dict.fromkeys(name for row in rows for name in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def study_of(folder, rows, draws=200, **settings):
    return analyse(FitConfig(str(save(folder / "runs.csv", rows)), str(folder), draws=draws, **settings))


NOISES = {
    "normal, 0.3%": lambda random, tokens: 0.003 * random.normal(size=tokens.shape),
    "normal, 1%": lambda random, tokens: 0.01 * random.normal(size=tokens.shape),
    "Student's t(3), 0.4%": lambda random, tokens: 0.004 * random.standard_t(3, tokens.shape),
    "0.1% to 1%, most on short runs": lambda random, tokens: (
        0.004 * (tokens / 2e7) ** -0.4 * random.normal(size=tokens.shape)
    ),
}


def coverage(folder, grid, noise, tables, draws=1000):
    """The share of intervals that hold the truth. Each table has a new law, and a second variant with a known gain."""
    random, hits = np.random.default_rng(0), defaultdict(list)
    larger = np.array([5e6]), np.array([2e8])  # five times the largest budget
    for _ in range(tables):
        (alpha, beta), gain = random.uniform(0.25, 0.45, 2), random.uniform(1, 3)
        law = Law(random.uniform(0.5, 1.8), 0.4 * 1e6**alpha, 0.4 * 3e7**beta, alpha, beta)
        gains = {"base": 1.0, "better": gain}
        rows = [row for name in gains for row in rows_of(law, grid, noise(random, grid[1]), gains[name], variant=name)]
        study = study_of(folder, rows, draws, baseline="base")
        hits["fitted"].append(len(study.fits) == 2)
        for name, fit in study.fits.items():
            truth = law._replace(A=law.A * gains[name] ** (-alpha / 2), B=law.B * gains[name] ** (-beta / 2))
            for constant, estimate in fit.constants().items():
                hits[constant].append(estimate.holds(getattr(truth, constant)))
            (run,) = rows_of(truth, larger, noise(random, larger[1]))
            hits["forecast"].append(fit.forecast(run["params"], run["tokens"]).holds(run["loss"]))
        hits["multiplier"] += [found.multiplier.holds(gain) for found in study.multipliers[:1]]
    return {name: np.mean(held) for name, held in hits.items()}


if __name__ == "__main__":
    cases = [((4, 3), name) for name in NOISES] + [
        (shape, name) for shape in ((6, 5), (10, 8)) for name in list(NOISES)[1::2]
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for shape, name in cases:
            shares = coverage(Path(scratch), isoflop_grid(*shape), NOISES[name], int(sys.argv[1]))
            print(
                f"{np.prod(shape)} points, {name}:",
                *(f"{what} {share:.1%}" for what, share in shares.items()),
                flush=True,
            )
