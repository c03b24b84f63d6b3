"""The plots of a run's page, each as HTML: the loss, every other metric, and the weights over depth."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from k3train.plots import COLOURS, GREY, inline, label, legend, panels
from k3train.report.history import History, stage_starts, thinned

if TYPE_CHECKING:
    from k3train.report.depth import Depth

TITLES = {
    "tokens_per_s": "Tokens a second",
    "grad_norm": "Gradient norm",
    "expert_load": "Busiest expert over the mean",
    "lr": "Learning rate",
    "mfu": "MFU, %",
    "peak_logit": "Largest attention logit",
    "peak_memory": "Peak GPU memory, GiB",
    "mtp_loss": "Multi-token prediction loss",
    "vision_grad_norm": "Vision gradient norm",
}
SCALES = {"mfu": 100, "peak_memory": 2**-30}
SHOWN_ELSEWHERE = ("step", "stage", "tokens", "seq_len", "loss", "val_loss", "val_bpb")


def loss(history: History) -> str:
    with panels(1, size=(12.6, 3.4)) as (axes,):
        _curve(axes, history, "loss", "training")
        if "val_loss" in history:
            scored = thinned(history, "val_loss")
            axes.plot(
                scored.tokens,
                scored.mean,
                "o",
                color=COLOURS[1],
                ms=5 if len(scored.mean) < 80 else 2,
                label="held out",
            )
        axes.set_title("Loss")
        # The fall of the first steps would flatten all the rest.
        if any((later := history["loss"][len(history["loss"]) // 100 :]) > 0):
            axes.set_yscale("log")
            axes.set_ylim(None, min(axes.get_ylim()[1], 1.15 * np.nanmax(later)))
            label(axes.yaxis, log=True)
        legend(axes, loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, borderaxespad=0)
        _name_stages(axes, history)
    return inline(axes, "Loss, with the stages' boundaries")


def _name_stages(axes: Axes, history: History) -> None:
    """By their row lengths. Stages too short for a label each share one."""
    lengths: dict[float, list[str]] = {}
    total = history["tokens"][-1]
    for row in stage_starts(history):
        start = history["tokens"][row - 1] if row else 0
        crowded = lengths and start - max(lengths) < 0.014 * total
        lengths.setdefault(max(lengths) if crowded else start, []).append(f"{history['seq_len'][row]:,.0f}")
    for (start, names), end in zip(lengths.items(), [*list(lengths)[1:], total], strict=True):
        text = f"rows of {' and '.join(names)}"
        axes.text(
            (start + end) / 2, 0.98, text, transform=axes.get_xaxis_transform(), ha="center", va="top", color="#555",
            rotation=0 if end - start > 0.007 * len(text) * total else 90, bbox={"color": "w", "pad": 0.5},
        )  # fmt: skip


def curves(history: History) -> str:
    names = [name for name in dict.fromkeys([*TITLES, *history]) if name in history and name not in SHOWN_ELSEWHERE]
    with panels(len(names), size=(4.2, 2.4)) as axes:
        for plot, name in zip(axes, names, strict=True):
            _curve(plot, history, name)
            plot.set_title(TITLES.get(name, name))
            label(plot.yaxis, log=name.endswith("grad_norm") and any(history[name] > 0))
            if name in ("tokens_per_s", "mfu", "lr", "peak_memory"):
                plot.set_ylim(0, 1.04 * plot.get_ylim()[1])
    return inline(axes[0], ", ".join(TITLES.get(name, name) for name in names))


def _curve(axes: Axes, history: History, name: str, caption: str | None = None) -> None:
    """The mean of each stretch, within the band of its extremes."""
    tokens, *values = thinned(history, name)
    mean, low, high = np.multiply(values, SCALES.get(name, 1))
    axes.plot(tokens, mean, "-" if len(tokens) > 30 else ".-", linewidth=1.1, label=caption)
    if (low < high).any():
        axes.fill_between(tokens, low, high, color=COLOURS[0], alpha=0.25, linewidth=0.6)
    for start in stage_starts(history)[1:]:
        axes.axvline(history["tokens"][start - 1], color=GREY, linewidth=0.8, linestyle="--")
    axes.set_xlim(0, 1.015 * history["tokens"][-1])
    label(axes.xaxis, "tokens")


def heat_map(depth: "Depth") -> str:
    readers, sources = depth.weights.shape
    with panels(1, size=(12.6, min(0.8 + 0.3 * sources, 6))) as (axes,):
        mesh = axes.imshow(depth.weights.T, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
        every = 1 if readers < 50 else 2 * (readers // 50 + 1)
        axes.set_xticks(
            range(0, readers, every),
            [name.replace(" ", "\n") for name in depth.readers[::every]],
            size=9 if readers < 30 else 7,
        )
        axes.set_yticks(range(sources), ["embedding", *(f"block {index}" for index in range(1, sources))])
        axes.grid(False)
        if readers > 36:
            axes.figure.colorbar(mesh, pad=0.01)
        for (reader, source), weight in np.ndenumerate(depth.weights) if readers <= 36 else ():
            if np.isfinite(weight):
                axes.text(
                    reader, source, f"{weight:.2f}", ha="center", va="center", color="w" if weight > 0.55 else "k"
                )
    return inline(axes, "Attention weights over depth")
