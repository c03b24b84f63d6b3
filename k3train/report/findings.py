"""A study in words and tables, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import fmean, stdev

import numpy as np

from k3train.fitting import isoflop
from k3train.fitting.fitted import Estimate
from k3train.fitting.points import grouped, repeats
from k3train.fitting.study import Study, Variant
from k3train.plots import scientific, short
from k3train.report.cautions import MOST_NAMES, cautions, some
from k3train.report.page import Section


def sections(study: Study) -> list[Section]:
    def rows(of: Callable[[Variant], Iterator[dict[str, str]]]) -> list[dict[str, str]]:
        named = len(study.variants) > 1
        return [{"variant": variant.name * named} | row for variant in study.variants for row in of(variant)]

    def best(variant: Variant) -> Iterator[dict[str, str]]:
        for run in map(variant.fit.best, study.budgets) if variant.fit else ():
            sizes = {"params": _range(run.params, short), "tokens": _range(run.tokens, short)}
            yield {"FLOPs": scientific(run.flops), **sizes, "loss": _range(run.loss)}

    def forecasts(variant: Variant) -> Iterator[dict[str, str]]:
        for params, tokens in study.config.forecast if variant.fit else ():
            assert variant.fit
            loss = variant.fit.forecast(params, tokens)
            yield sized(params, tokens, variant.fit.flops(params, tokens)) | {"loss": _range(loss)}

    def held_out(variant: Variant) -> Iterator[dict[str, str]]:
        for run in variant.held_out[-MOST_NAMES:]:
            yield sized(run.params, run.tokens, run.flops) | outcome(run.forecast, run.loss)

    def minima(variant: Variant) -> Iterator[dict[str, str]]:
        for curve in variant.curves:
            row = {"FLOPs": scientific(curve.flops), "sizes": str(len(curve.points.loss)), "best params": "none inside"}
            yield row | (
                {"best params": short(curve.minimum), "loss": f"{curve.loss(curve.minimum):.4f}"}
                if curve.minimum
                else {}
            )

    def exponents(variant: Variant) -> Iterator[dict[str, str]]:
        found = {"by the law": variant.fit and Estimate.of(variant.fit.size_exponent())}
        found["by the minima"] = isoflop.size_exponent(variant.curves)
        if row := {name: _range(estimate, "{:.2f}".format) for name, estimate in found.items() if estimate}:
            yield row

    def searched(variant: Variant) -> Iterator[dict[str, str]]:
        for search in variant.searches:
            best = {"best": f"{search.setting} {search.best:g}", "loss": f"{search.losses[search.best]:.4f}"}
            yield {"params": short(search.params), "tokens": short(search.tokens)} | best

    def seeds(variant: Variant) -> Iterator[dict[str, str]]:
        for same in (same for same in repeats(variant.runs) if len(same) > 1):
            losses = [run.loss for run in same]
            spread = {"runs": str(len(same)), "mean": f"{fmean(losses):.4f}", "deviation": f"{stdev(losses):.4f}"}
            yield sized(same[0].params, same[0].tokens, same[0].flops) | spread

    multipliers = [
        {"variant": found.variant, "baseline": found.baseline, "baseline's FLOPs": scientific(found.flops)}
        | {"loss": f"{found.loss:.4f}", "multiplier": _range(found.multiplier, "{:.3g}x".format)}
        | {"note": "extrapolated" * found.extrapolated}
        for found in study.multipliers
    ]
    every = [
        Section("The law", "loss = E + A / params^alpha + B / tokens^beta. Brackets hold 95% intervals.", _laws(study)),
        Section(
            "Compute multiplier",
            "How many times fewer FLOPs reach the baseline's loss, each at its best size.",
            multipliers,
        ),
        Section("Against the baseline", "Mean losses at one width and length, with 95% intervals.", _gaps(study)),
        Section("Left out", "", rows(_left_out), words=True),
        Section("Cautions", "", _cautions(study), words=True),
        Section("Forecasts", "", rows(forecasts)),
        Section("The best run for a budget", "", rows(best)),
        Section("Held out", _held_out_text(study), rows(held_out)),
        Section("Searches", "", rows(searched)),
        Section("Repeats", "The loss's mean and standard deviation over runs of one size and length.", rows(seeds)),
        Section("IsoFLOP minima", "", rows(minima)),
        Section("The best size grows as this power of the budget", "", rows(exponents)),
    ]
    return [section for section in every if section.rows]


def _laws(study: Study) -> list[dict[str, str]]:
    """A column for each variant."""
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for variant, fit in study.fits.items():
        facts = {name: _range(estimate, "{:.4g}".format) for name, estimate in fit.constants().items()}
        for name, fact in (facts | {"points": str(len(fit.points.loss)), "scatter": f"{fit.noise:.2%}"}).items():
            rows[name][variant if len(study.variants) > 1 else "value"] = fact
    return [{"": name} | row for name, row in rows.items()]


def _gaps(study: Study) -> list[dict[str, str]]:
    return [
        {"variant": gap.variant, "baseline": gap.baseline, "params": short(gap.params), "FLOPs": scientific(gap.flops)}
        | {"runs": str(gap.runs), "loss": f"{gap.loss:.4f}", "above the baseline": f"{gap.gap:+.4f}"}
        | {"give or take": "" if gap.margin is None else f"{gap.margin:.4f}"}
        for gap in study.gaps
    ]


def _cautions(study: Study) -> list[dict[str, str]]:
    """Each once, though several variants earn it."""
    names = defaultdict(list)
    for variant in study.variants:
        for text in cautions(variant):
            names[text].append(variant.name)
    return [{"variant": some(names[text]) * (len(study.variants) > 1), "caution": text} for text in names]


def sized(params: float, tokens: float, flops: float) -> dict[str, str]:
    return {"params": short(params), "tokens": short(tokens), "FLOPs": scientific(flops)}


def outcome(forecast: Estimate, loss: float | None) -> dict[str, str]:
    measured = {"measured": f"{loss:.4f}", "error": f"{forecast.value / loss - 1:+.2%}"} if loss else {}
    return {"forecast": _range(forecast)} | measured


def _left_out(variant: Variant) -> Iterator[dict[str, str]]:
    for reason, runs in grouped(variant.runs, lambda run: run.left_out).items():
        if reason:
            names = [f"{run.name} (loss {run.loss:.4g})" if run.loss > 0 else run.name for run in runs]
            yield {"runs": some(names), "why": reason}


def _held_out_text(study: Study) -> str:
    errors = [abs(run.error) for variant in study.variants for run in variant.held_out] or [0]
    return (
        f"A law fitted without the {len(errors)} largest points misses them by {np.mean(errors):.2%} on average, "
        f"and by {max(errors):.2%} at worst."
    )


def _range(estimate: Estimate, form: Callable[[float], str] = "{:.4f}".format) -> str:
    return "{} ({} to {})".format(*map(form, estimate))
