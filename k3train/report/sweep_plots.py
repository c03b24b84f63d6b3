"""The plots of a study: the laws with their bands, the IsoFLOP curves, searches over a setting, and ablations."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from k3train.fitting.fitted import Estimate, Fitted
from k3train.fitting.law import Array
from k3train.fitting.study import Study, Variant
from k3train.fitting.table import SEARCHED
from k3train.plots import COLOURS, GREY, label, legend, panels, scientific, short

MOST_GAPS = 40
BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}


def law(study: Study, forecasts: list[dict[str, Any]]) -> Axes | None:
    """`forecasts` were written down before their runs, which are not among the study's."""
    shown_elsewhere = any(variant.searches for variant in study.variants) or study.gaps
    if not study.fits and (shown_elsewhere or not any(run.loss > 0 for run in study.runs)):
        return None
    compared = study.multipliers
    with panels(
        4 if compared else 3 if study.fits else 1, 2 if compared else 3, (6.3, 3.7) if compared else (4.2, 3.6)
    ) as axes:
        flops = [run.flops for run in study.runs]
        most = max(3 * max(flops), *study.config.budgets, *(1.3 * run["flops"] for run in forecasts), 0)
        budgets = np.geomspace(min(flops) / 1.2, most, 50)
        for variant, colour in _coloured(study):
            _runs(axes[0], variant, colour, len(study.variants) > 1)
            for run in (run for run in forecasts if run["variant"] == variant.name):
                margins = [[run["predicted"] - run["low"]], [run["high"] - run["predicted"]]]
                axes[0].errorbar(run["flops"], run["predicted"], margins, fmt="_", color=colour, capsize=4)
                axes[0].plot(run["flops"], run.get("loss") or np.nan, "*", color=colour, ms=12, mec="white", zorder=5)
            if fit := variant.fit:
                points = fit.points
                _band(axes[0], budgets, fit.frontier, colour)
                misses = 100 * (points.loss / fit.law.loss(points.params, points.tokens) - 1)
                axes[1].plot(points.flops, misses, "o", color=colour, alpha=0.7, mew=0)
                _band(axes[2], budgets, partial(_best_sizes, fit), colour)
                if minima := [(curve.flops, curve.minimum) for curve in variant.curves if curve.minimum]:
                    axes[2].plot(*np.transpose(minima), "D", color=colour, mec="white", ms=7, label="IsoFLOP minimum")
                if compared and variant.name != compared[0].baseline:
                    base = study.fits[compared[0].baseline]
                    _band(axes[3], budgets, partial(fit.multiplier, base), colour)
        _finish(axes, bool(forecasts), compared[0].baseline if compared else "")
        if compared:  # near the other law's floor a multiplier falls to nothing, which would flatten the rest
            axes[3].set_ylim(max(axes[3].get_ylim()[0], min(1, compared[0].multiplier.value) / 10))
    return axes[0]


def _finish(axes: list[Axes], forecasts: bool, baseline: str) -> None:
    titles = ["Runs, and the best loss for a budget", "Each point against the law", "The best size"]
    titles = [*titles, f"Compute multiplier over {baseline}"] if len(axes) > 1 else ["Runs"]
    units = ["loss", "% above the law", "params", "times less compute"]
    for index, (plot, title, unit) in enumerate(zip(axes, titles, units, strict=False)):
        plot.set_title(title)
        if index in (1, 3):
            plot.axhline(index == 3, color=GREY, linewidth=0.8)
        label(plot.xaxis, "the baseline's FLOPs" if index == 3 else "FLOPs", log=True)
        label(plot.yaxis, unit, log=index != 1)
    if forecasts:
        axes[0].plot([], "*", color=GREY, ms=9, label="run after its forecast (bar)")
    if len(axes) > 1:
        axes[0].fill_between([], [], color=GREY, alpha=0.25, linewidth=0, label="95% band")
    for plot in axes:
        legend(plot)


def _runs(axes: Axes, variant: Variant, colour: str, named: bool) -> None:
    kept = np.reshape([(run.flops, run.loss) for run in variant.runs if not run.left_out], (-1, 2))
    axes.plot(*kept.T, "o", color=colour, alpha=0.7, mew=0, label=variant.name if named else None)
    # A diverged run would flatten the rest, and is named in the tables.
    ceiling = 1.5 * kept[:, 1].max(initial=0) or np.inf
    if others := [(run.flops, run.loss) for run in variant.runs if run.left_out and run.loss < ceiling]:
        axes.plot(*np.transpose(others), "x", color=colour, label="left out")


def _best_sizes(fit: Fitted, flops: float) -> Array:
    return fit.optimum(flops)[0]


def _band(axes: Axes, budgets: Array, under_each_law: Callable[[float], Array], colour: str) -> None:
    value, low, high = np.transpose([Estimate.of(under_each_law(flops)) for flops in budgets])
    axes.plot(budgets, value, color=colour)
    # A band without bounds would hide everything else.
    axes.fill_between(budgets, *np.clip([low, high], value / 30, value * 30), color=colour, alpha=0.15, linewidth=0)


def isoflop(study: Study) -> Axes | None:
    if not (variants := [variant for variant in study.variants if variant.curves]):
        return None
    with panels(len(variants), 2, (6.3, 4.0)) as axes:
        for plot, variant in zip(axes, variants, strict=True):
            shades = colormaps["viridis"](np.linspace(0.85, 0, len(variant.curves)))
            for curve, shade in zip(variant.curves, shades, strict=True):
                sizes = np.geomspace(curve.points.params.min(), curve.points.params.max())
                plot.plot(curve.points.params, curve.points.loss, "o", color=shade, label=scientific(curve.flops))
                plot.plot(sizes, curve.loss(sizes), color=shade)
                if curve.minimum:
                    plot.plot(curve.minimum, curve.loss(curve.minimum), "D", color=shade, mec="white", ms=8)
            plot.set_title("IsoFLOP curves" + f" of {variant.name}" * (len(study.variants) > 1))
            if plot is not axes[0]:
                plot.sharey(axes[0])
            label(plot.xaxis, "params", log=True)
            label(plot.yaxis, "loss")
            legend(plot, title="FLOPs", **BESIDE)
    return axes[0]


def searches(study: Study) -> Axes | None:
    every = [(variant.name, search) for variant in study.variants for search in variant.searches]
    if not (settings := [name for name in SEARCHED if any(search.setting == name for _, search in every)]):
        return None
    with panels(len(settings), 2, (6.3, 4.0)) as axes:
        for name, search in every:
            plot = axes[settings.index(search.setting)]
            caption = f"{name}: " * (len(study.variants) > 1) + f"{short(search.params)} x {short(search.tokens)}"
            (line,) = plot.plot(list(search.losses), list(search.losses.values()), "o-", label=caption)
            plot.plot(search.best, search.losses[search.best], "D", color=line.get_color(), mec="white", ms=8)
        for plot, setting in zip(axes, settings, strict=True):
            plot.set_title(f"Search over {setting}")
            label(plot.xaxis, setting, log=True)
            label(plot.yaxis, "loss")
            legend(plot, title="params x tokens", **BESIDE)
    return axes[0]


def gaps(study: Study) -> Axes | None:
    if not (found := study.gaps[:MOST_GAPS][::-1]):
        return None
    several = len({gap.variant for gap in found}) < len(found)
    names = [gap.variant + f", {short(gap.params)} at {scientific(gap.flops)}" * several for gap in found]
    with panels(1, size=(9, 1.2 + 0.3 * len(found))) as (axes,):
        margins = [gap.margin or 0 for gap in found]
        axes.errorbar([gap.gap for gap in found], range(len(found)), xerr=margins, fmt="o", capsize=4)
        axes.set_yticks(range(len(found)), names)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.set_title(f"Against {found[0].baseline}")
        label(axes.xaxis, "loss above the baseline's")
    return axes


def _coloured(study: Study) -> Iterator[tuple[Variant, str]]:
    return ((variant, COLOURS[index % len(COLOURS)]) for index, variant in enumerate(study.variants))
