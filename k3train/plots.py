"""One look for every plot. Draw inside `with panels(...) as axes`, then pass any of them to `save` or `inline`.

Nothing here touches pyplot, so no window opens and the caller's own matplotlib settings stay as they were.
"""

import base64
import html
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cycler import cycler
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from k3train import units

COLOURS = ["#2f6db0", "#e0782b", "#2e9470", "#c2455d", "#8062b5", "#8a6d3b", "#3aa6c4", "#666666"]
GREY = "#8c8c8c"
LOOK: dict[str, Any] = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "figure.constrained_layout.h_pad": 0.07,
    "font.size": 9.5,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "savefig.dpi": 144,
    "svg.hashsalt": "k3train",  # the same plot gives the same bytes
    "text.parse_math": False,  # a $ in a run's name is a $
}


@contextmanager
def panels(count: int = 1, columns: int = 3, size: tuple[float, float] = (4.2, 3.0)) -> Iterator[list[Axes]]:
    """`count` plots in one figure, each `size` inches wide and high."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    with style.context(["default", LOOK]):
        figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def image(axes: Axes, kind: str) -> bytes:
    """The whole figure that `axes` is in, as png or svg."""
    assert isinstance(axes.figure, Figure)
    with style.context(["default", LOOK]):  # ticks are made as they are drawn
        axes.figure.savefig(file := io.BytesIO(), format=kind, metadata={"Date": None})
    return file.getvalue()


def save(axes: Axes, file: Path) -> None:
    file.write_bytes(image(axes, file.suffix[1:]))


def inline(axes: Axes, description: str) -> str:
    """The whole figure as an HTML image that needs no other file."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(image(axes, 'svg')).decode()}"
    return f'<img alt="{html.escape(description)}" style="max-width:100%" src="{source}">'


def legend(axes: Axes, **options: Any) -> None:
    """Of whatever has a label, each label once. Of more than fit, evenly spaced ones are named."""
    handles, labels = axes.get_legend_handles_labels()
    if named := dict(zip(labels, handles, strict=True)):
        shown = list(named)[:: 1 + len(named) // 15]
        axes.legend([named[text] for text in shown], shown, **options)


def short(value: float) -> str:
    """0.0123, 4.56, 78.9K, 1.2M, 3B, 4T or 5e15."""
    return units.short(value) if 1e3 <= value < 0.9995e15 else scientific(value)


def scientific(value: float) -> str:
    """For FLOPs: 1.2e15."""
    return f"{value:.3g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def label(axis: Axis, text: str = "", log: bool = False) -> None:
    """Name an axis, once its data is drawn, and give it short numbers."""
    axis.set_label_text(text)
    if log:
        axis.axes.set(**{f"{'x' if axis is axis.axes.xaxis else 'y'}scale": "log"})
        decades = math.log10(max(view := axis.get_view_interval()) / min(view))
        steps = (1,) if decades > 2.5 else (1, 2, 5) if decades > 1 else (1, 1.5, 2, 3, 4, 6, 8)
        axis.set_major_locator(
            ticker.LogLocator(subs=steps) if decades > 0.5 else ticker.MaxNLocator(8, steps=[1, 2, 5])
        )
        axis.set_minor_locator(ticker.NullLocator())
    form = scientific if "FLOPs" in text else short
    axis.set_major_formatter(lambda value, _: form(value) if abs(value) >= 1e3 else f"{value:.6g}")
