"""Plots of an evaluation, from what its scores.json holds."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from k3train import plots

MOST_SOURCES = 30  # in the plot; the largest are shown
LOSS, RETRIEVAL = "loss.png", "retrieval.png"


def draw(scores: dict[str, Any], folder: Path) -> None:
    with_text = (source for source in scores["sources"] if source["bits_per_byte"] is not None)
    sources = sorted(with_text, key=lambda source: -source["tokens"])[:MOST_SOURCES][::-1]
    with plots.panels(2, size=(4.8, max(3.0, len(sources) / 5))) as (by_source, by_position):
        bars = by_source.barh(range(len(sources)), [source["bits_per_byte"] for source in sources])
        by_source.set_yticks(range(len(sources)), [source["source"][:40] for source in sources])
        by_source.bar_label(bars, fmt="%.3f", padding=3)
        by_source.set(title="Held-out text by source", xlabel="bits per byte", xmargin=0.15)
        by_source.yaxis.grid(False)
        by_position.plot(*([row[key] for row in scores["positions"]] for key in ("last", "loss")), "o-")
        by_position.set(title="Loss by position", ylabel="nats a token")
        plots.label(by_position.xaxis, "tokens of the document seen, up to", log=True)
    plots.save(by_source, folder / LOSS)
    (folder / RETRIEVAL).unlink(missing_ok=True)  # an earlier evaluation's would not match these scores
    if tasks := scores["retrieval"]:
        with plots.panels(len(tasks), size=(4.8, 3.2)) as axes:
            for panel, (task, rows) in zip(axes, tasks.items(), strict=True):
                draw_retrieval(panel, task, rows)
        plots.save(axes[0], folder / RETRIEVAL)


def draw_retrieval(axes: Axes, title: str, rows: list[dict[str, Any]]) -> None:
    """A cell for each length and depth. One with no question stays blank."""
    asked, right = (np.array([row[key] for row in rows]).T for key in ("asked", "right"))
    percent = 100 * right / np.ma.masked_equal(asked, 0)
    axes.imshow(percent, cmap="Blues", vmin=0, vmax=100, aspect="auto", extent=(0, len(rows), 100, 0))
    for depth, column in np.argwhere(asked) if max(asked.shape) <= 12 else ():
        value, middle = percent[depth, column], (column + 0.5, 100 * (depth + 0.5) / len(asked))
        axes.annotate(f"{value:.0f}", middle, ha="center", va="center", color="white" if value > 60 else "black")
    axes.set_xticks(np.arange(len(rows)) + 0.5, [_binary(row["length"]) for row in rows])
    axes.set(title=f"{title}: % right", xlabel="row length", ylabel="depth of the evidence, %")
    axes.grid(False)


def _binary(length: int) -> str:
    """As context lengths are spoken: 512, 16K, 1M."""
    units = {"M": 1 << 20, "K": 1 << 10, "": 1}
    return next(f"{length // size}{unit}" for unit, size in units.items() if length % size == 0)
