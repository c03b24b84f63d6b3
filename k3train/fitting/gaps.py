"""Compares variants like for like, as ablations need: at one size and length, with no law."""

from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from k3train.fitting.points import grouped
from k3train.fitting.table import Run


class Gap(NamedTuple):
    variant: str
    baseline: str
    params: float  # the baseline's, like its FLOPs
    flops: float
    runs: int
    loss: float  # their mean
    gap: float  # above the baseline's mean
    margin: float | None  # half of its 95% interval; None with no repeats


def gaps(runs: list[Run], baseline: str) -> list[Gap]:
    """A switch changes params a little, and the tokens that a budget buys, so the width and the budget match runs."""
    found = []
    kept = (run for run in runs if not run.left_out)
    for alike in grouped(kept, lambda run: (run.cells.get("width") or run.params, run.budget or run.tokens)).values():
        variants = grouped(alike, lambda run: run.variant)
        means = {name: fmean(run.loss for run in seeds) for name, seeds in variants.items()}
        squares, spare = _noise(alike, means)
        for name, seeds in variants.items() if (base := variants.pop(baseline, [])) else ():
            share = 1 / len(seeds) + 1 / len(base)
            margin = float(stdtrit(spare, 0.975) * (share * squares / spare) ** 0.5) if spare else None
            loss = means[name]
            found.append(
                Gap(name, baseline, base[0].params, base[0].flops, len(seeds), loss, loss - means[baseline], margin)
            )
    return found


def _noise(runs: list[Run], means: dict[str, float]) -> tuple[float, int]:
    """A sum of squares and its degrees of freedom. Three seeds say little, so all variants share one estimate."""
    seeds = list(grouped(runs, lambda run: run.cells.get("seed")).values())
    # A seed's luck, such as its order of the data, cancels between variants that each ran it once.
    paired = all(sorted(run.variant for run in same) == sorted(means) for same in seeds)
    blocks = [np.array([run.loss - means[run.variant] for run in same]) for same in (seeds if paired else [runs])]
    return sum(len(block) * block.var() for block in blocks), len(runs) - len(means) - len(blocks) + 1
