"""A study as fit.json."""

import math
from dataclasses import asdict
from typing import Any

from k3train.fitting import isoflop
from k3train.fitting.fitted import Estimate
from k3train.fitting.law import Law
from k3train.fitting.study import Study, Variant
from k3train.report.cautions import cautions

VERSION = 1


def record(study: Study) -> dict[str, Any]:
    """The first variant's law also stands at the top, where a table with one variant is read."""
    variants = {variant.name: _variant_record(variant, study) for variant in study.variants}
    first = variants[name := next(iter(study.fits or variants))]
    top = {key: first.get(key) for key in (*Law._fields, "intervals", "points", "left_out", "cautions")}
    rest = {
        "variants": variants,
        "multipliers": study.multipliers,
        "gaps": study.gaps,
        "settings": asdict(study.config),
    }
    return _plain({"version": VERSION, "variant": name} | top | rest)


def _variant_record(variant: Variant, study: Study) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if fit := variant.fit:
        found = fit.law._asdict() | {"intervals": {name: both[1:] for name, both in fit.constants().items()}}
        found |= {"points": len(fit.points.loss), "scatter": fit.noise}
        found["size_exponent"] = Estimate.of(fit.size_exponent())
        found["best"] = [fit.best(flops) for flops in study.budgets]
        found["forecasts"] = [
            {"params": params, "tokens": tokens, "loss": fit.forecast(params, tokens)}
            for params, tokens in study.config.forecast
        ]
        found["held_out"] = [run._asdict() | {"error": run.error} for run in variant.held_out]
    found["searches"] = [search._asdict() | {"best": search.best} for search in variant.searches]
    found |= {"with_outliers": variant.with_outliers, "misfit": variant.misfit}
    found["isoflop"] = [
        {"flops": curve.flops, "params": curve.minimum, "edge": curve.edge or None}
        | {"loss": curve.minimum and float(curve.loss(curve.minimum))}
        for curve in variant.curves
    ]
    found["isoflop_size_exponent"] = isoflop.size_exponent(variant.curves)
    found["left_out"] = [
        {"name": run.name, "line": run.line, "loss": run.loss, "why": run.left_out}
        for run in variant.runs
        if run.left_out
    ]
    return found | {"cautions": list(cautions(variant))}


def _plain(value: Any) -> Any:
    """Named tuples become objects, and what JSON has no number for becomes null."""
    if hasattr(value, "_asdict") or isinstance(value, dict):
        return {key: _plain(item) for key, item in (value if isinstance(value, dict) else value._asdict()).items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
