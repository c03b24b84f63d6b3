"""Everything that a table of runs has to say: each variant's law and curves, checks on them, and the multipliers."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from k3train.errors import require
from k3train.fitting import isoflop
from k3train.fitting.config import FitConfig
from k3train.fitting.fitted import Estimate, Fitted
from k3train.fitting.gaps import Gap, gaps
from k3train.fitting.law import Law, Solver
from k3train.fitting.misfit import Misfit, misfit
from k3train.fitting.points import (
    Points,
    grouped,
    leave_out_beaten,
    leave_out_diverged,
    leave_out_outliers,
    obstacle,
    outliers,
    points_of,
)
from k3train.fitting.searches import Search, searches
from k3train.fitting.table import RUNS, Run, read_runs


class HeldOut(NamedTuple):
    params: float
    tokens: float
    flops: float
    loss: float
    forecast: Estimate

    @property
    def error(self) -> float:
        return self.forecast.value / self.loss - 1


class Multiplier(NamedTuple):
    """The baseline, given `flops`, reaches `loss`. The variant reaches it with `multiplier` times fewer."""

    variant: str
    baseline: str
    flops: float
    loss: float
    multiplier: Estimate
    extrapolated: bool


@dataclass
class Variant:
    name: str
    runs: list[Run]
    searches: list[Search]
    curves: list[isoflop.Curve] = field(default_factory=list)
    fit: Fitted | None = None
    refusal: str = ""  # why it has no fit
    with_outliers: Law | None = None  # the law had none been left out
    held_out: list[HeldOut] = field(default_factory=list)
    misfit: Misfit | None = None
    suspects: list[tuple[str, float]] = field(default_factory=list)  # outliers kept: name, loss over the law's


@dataclass
class Study:
    config: FitConfig
    path: Path
    runs: list[Run]
    variants: list[Variant]

    @property
    def fits(self) -> dict[str, Fitted]:
        return {variant.name: variant.fit for variant in self.variants if variant.fit}

    @property
    def refusal(self) -> str:
        """Why no variant has a law."""
        named = len(self.variants) > 1
        reasons = "; ".join(f"for {variant.name}, " * named + variant.refusal for variant in self.variants[:5])
        gone = [f"{run.name} ({run.left_out})" for run in self.runs if run.left_out]
        left_out = f" Left out: {len(gone)} of {len(self.runs)} runs, such as {gone[0]}." if gone else ""
        return f"{self.path} cannot determine the law: {reasons}.{left_out}"

    @property
    def budgets(self) -> list[float]:
        largest = max((fit.points.flops.max() for fit in self.fits.values()), default=0)
        return self.config.budgets or [float(f"{largest * times:.2g}") for times in (1, 10, 100)]

    @property
    def multipliers(self) -> list[Multiplier]:
        """For each variant, first where both laws are best known, then at the largest run and at `budgets=`."""
        if len(fits := self.fits) < 2:
            return []
        middle = float(np.exp(np.mean([np.log(fit.points.flops).mean() for fit in fits.values()])))
        baseline = self.config.baseline or max(fits, key=lambda name: fits[name].frontier(middle)[0])
        if baseline not in fits:
            return []
        base, found = fits.pop(baseline), []
        least, most = base.points.flops.min(), base.points.flops.max()
        for name, fit in fits.items():
            span = fit.points.flops.min(), fit.points.flops.max()
            shared = np.clip([base.flops_for(fit.frontier(flops)[0])[0] for flops in span], least, most)
            for flops in map(float, dict.fromkeys([shared.prod() ** 0.5, most, *self.config.budgets])):
                loss, times = float(base.frontier(flops)[0]), Estimate.of(fit.multiplier(base, flops))
                inside = times.value > 0 and base.covers(flops) and fit.covers(flops / times.value)
                found.append(Multiplier(name, baseline, flops, loss, times, not inside))
        return found

    @property
    def gaps(self) -> list[Gap]:
        """Where there are no laws to compare."""
        return [] if self.multipliers else gaps(self.runs, self.config.baseline or self.variants[0].name)


def analyse(config: FitConfig) -> Study:
    path = Path(config.runs).expanduser()
    runs = read_runs(path := path / RUNS if path.is_dir() else path)
    for name in [*config.leave_out, *config.keep]:
        require(any(run.among([name]) for run in runs), f"{path} has no run {name}: give a name, or a line's number.")
    variants = grouped(runs, lambda run: run.variant)
    known = config.baseline in (None, *variants)
    require(known, f"baseline={config.baseline} is not in the variant column: use one of {', '.join(variants)}.")
    for run in runs:
        if run.among(config.leave_out):
            run.left_out = "named in leave_out"
    return Study(config, path, runs, [_variant(name, its_runs, config) for name, its_runs in variants.items()])


def _variant(name: str, runs: list[Run], config: FitConfig) -> Variant:
    variant, seed = Variant(name, runs, searches(runs)), zlib.crc32(name.encode())
    leave_out_beaten(runs)
    leave_out_diverged(runs, config.keep)
    every = points_of(runs)
    variant.refusal = obstacle(every.params, every.tokens)
    if not variant.refusal and config.outliers == "drop":
        leave_out_outliers(runs, config.keep)
    points = points_of(runs)
    variant.curves = isoflop.curves(points)
    if variant.refusal:
        return variant
    if len(points.loss) < len(every.loss):
        variant.with_outliers = Solver(every.params, every.tokens).fit(every.loss)
    fit = Fitted(points, config.draws, seed)
    if not (refusal := _flat(fit)):
        variant.fit, variant.misfit, variant.held_out = fit, misfit(fit), _held_out(points, config.draws, seed)
        variant.suspects = [(", ".join(run.name for run in same), ratio) for same, ratio, _ in outliers(runs)]
    variant.refusal = refusal
    return variant


def _flat(fit: Fitted) -> str:
    law, points = fit.law, fit.points
    terms = {"params": law.A * points.params**-law.alpha, "tokens": law.B * points.tokens**-law.beta}
    for name, term in terms.items():
        if np.ptp(term) < 2 * max(fit.noise, 1e-4) * np.median(points.loss):
            return f"the loss does not fall with {name} by more than its scatter of {fit.noise:.1%}, so widen the grid"
    return "" if fit.growth > 0.1 else "flops / tokens does not grow with params, so check the flops column"


def _held_out(points: Points, draws: int, seed: int) -> list[HeldOut]:
    """The largest tenth of the runs, with the rest of their budget, as the others forecast them."""
    largest = points.flops * isoflop.SAME_BUDGET >= np.sort(points.flops)[-max(1, len(points.flops) // 10)]
    rest, held = points.where(~largest), points.where(largest)
    if obstacle(rest.params, rest.tokens):
        return []
    fit = Fitted(rest, draws, seed)
    rows = sorted(np.transpose([held.flops, held.params, held.tokens, held.loss]).tolist())
    return [HeldOut(params, tokens, flops, loss, fit.forecast(params, tokens)) for flops, params, tokens, loss in rows]
