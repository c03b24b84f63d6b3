"""Compares variants like for like, as ablations need: at one size and length, with no law."""

from statistics import fmean
from typing import NamedTuple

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
        # Three seeds say little of the noise, so all variants share one estimate of it.
        squares, spare = sum((run.loss - means[run.variant]) ** 2 for run in alike), len(alike) - len(variants)
        for name, seeds in variants.items() if (base := variants.pop(baseline, [])) else ():
            share = 1 / len(seeds) + 1 / len(base)
            margin = float(stdtrit(spare, 0.975) * (share * squares / spare) ** 0.5) if spare else None
            loss = means[name]
            found.append(
                Gap(name, baseline, base[0].params, base[0].flops, len(seeds), loss, loss - means[baseline], margin)
            )
    return found
