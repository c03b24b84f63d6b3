"""What tests of sweeps share."""

import csv

from k3train.data import TokenStore, prepare_store
from k3train.scaling.config import load_sweep
from k3train.scaling.grid import Grid

SMALL = [
    "widths=[32]",
    "model.layers=2",
    "curriculum.stages.0.length=16",
    "curriculum.stages.0.batch=64",
    "eval.tokens=256",
    "run.device=cpu",
    "workers=1",
]


def arguments(corpus, output, *more):
    return [*SMALL, f"data.path={corpus}", f"output={output}", *more]


def grid_of(corpus, output, *more):
    grid = Grid(load_sweep(arguments(corpus, output, *more)))
    grid.store = TokenStore(prepare_store(grid.data, 0))
    return grid


def table(output):
    with (output / "runs.csv").open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}
