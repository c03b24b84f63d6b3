"""The test of a law: a forecast for a larger run, stored before that run starts and never changed."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from k3train.config.dial import WIDTHS
from k3train.errors import require
from k3train.fitting.config import FitConfig
from k3train.fitting.points import obstacle
from k3train.fitting.study import Variant, analyse
from k3train.model.counts import count
from k3train.report.cautions import cautions
from k3train.report.sweep import FORECASTS
from k3train.scaling import records
from k3train.scaling.grid import Grid, Line, Point
from k3train.scaling.records import Record


def _larger_point(grid: Grid, line: Line, flops: float) -> Point:
    recipe = grid.recipe(line)
    steps = math.ceil(flops / grid.step_flops(recipe, recipe.curriculum.stages[0]))
    return grid.ladder(line, {steps: None}, "forecasts")[0]


def planned(grid: Grid, points: Sequence[Point]) -> list[Point]:
    """The larger runs, as far as they are known before the fit. Refuses a grid that could give no forecast."""
    config = grid.config
    if not config.forecast.times:
        return []
    for variant in config.forecast_variants:
        pairs = {(count(point.recipe.model).active, point.tokens) for point in points if point.line.variant == variant}
        why = obstacle(*np.reshape(list(pairs), (-1, 2)).T)
        require(not why, f"No forecast could be made for {variant}: {why}. Add points, or set forecast.times=null.")
    flops, width = config.forecast.times * max(p.flops for p in points), config.forecast.width or max(config.widths)
    stored = [] if config.forecast.width else records.read(Path(config.output, FORECASTS)).get("forecasts", [])
    made = {run["variant"] for run in stored if "status" in run and run["flops"] >= flops}  # at a width of the law's
    return [_larger_point(grid, Line(name, width), flops) for name in config.forecast_variants if name not in made]


def forecast(grid: Grid, points: Sequence[Point], fit: FitConfig) -> list[Point]:
    """The runs to make. Their forecasts are on disk when this returns."""
    config, file, runs = grid.config, Path(grid.config.output, FORECASTS), []
    flops = (config.forecast.times or 0) * max(point.flops for point in points)
    study, stored = analyse(fit), records.read(file).get("forecasts", [])
    doubts = {variant.name: _doubts(variant) for variant in study.variants}
    for variant in config.forecast_variants:
        require(variant in study.fits, f"The points of {variant} determine no law, so there is no forecast: see above.")
        law = study.fits[variant]
        best = min(
            (p for p in points if p.line.variant == variant), key=lambda p: records.result(p).get("loss", math.inf)
        )
        width = config.forecast.width or _nearest_width(grid, variant, law.best(flops).params.value)
        runs.append(run := _larger_point(grid, best.line._replace(width=width), flops))
        if not any(entry["name"] == run.name for entry in stored):
            require(not run.folder.exists(), f"{run.folder} has no forecast from before it began: delete it.")
            params = count(run.recipe.model).active
            value, low, high = law.forecast(params, run.tokens)
            entry = {"name": run.name, "variant": variant, "params": params, "tokens": run.tokens, "flops": run.flops}
            written = datetime.now(UTC).isoformat(timespec="seconds")
            entry |= {"predicted": value, "low": low, "high": high, "cautions": doubts[variant]}
            stored.append(entry | {"written": written})
    records.write(file, {"forecasts": stored})
    return runs


def settle(folder: Path, runs: Sequence[Point]) -> list[str]:
    """Stores each outcome beside its forecast, and words both."""
    outcomes = {run.name: records.result(run) for run in runs}
    stored = [entry | outcomes.get(entry["name"], {}) for entry in records.read(folder / FORECASTS)["forecasts"]]
    records.write(folder / FORECASTS, {"forecasts": stored})
    return [_worded(entry) for entry in stored if entry["name"] in outcomes]


def _worded(entry: Record) -> str:
    said = "Forecast for {name}, {flops:.3g} FLOPs: {predicted:.4f} ({low:.4f} to {high:.4f}).".format(**entry)
    if "loss" in entry:
        loss = entry["loss"]
        side = "inside" if entry["low"] <= loss <= entry["high"] else "outside"
        return f"{said} It reached {loss:.4f}, {side} that interval: an error of {entry['predicted'] / loss - 1:+z.1%}."
    if "status" in entry:
        return f"{said} It diverged."
    return "\n  ".join([f"{said} Its run is next; Ctrl-C loses no point.", *entry.get("cautions", [])])


def _doubts(variant: Variant) -> list[str]:
    worst = max((run.error for run in variant.held_out), key=abs, default=None)
    tested = [] if worst is None else [f"Fitted without its largest points, the law misses them by up to {worst:+.1%}."]
    return [*cautions(variant), *tested]


def _nearest_width(grid: Grid, variant: str, params: float) -> int:
    def active(width: int) -> int:
        return count(grid.recipe(Line(variant, width)).model).active

    above = bisect_left(WIDTHS, params, key=active)
    return min(WIDTHS[max(above - 1, 0) : above + 1], key=lambda width: abs(math.log(active(width) / params)))
