"""The page of one run, finished or not: its curves, its stages, and where its sublayers read from."""

from html import escape
from pathlib import Path

import numpy as np

from k3train.errors import UserError
from k3train.plots import short
from k3train.report import run_plots
from k3train.report.config import ReportConfig
from k3train.report.history import History, read_history, stage_starts
from k3train.report.page import Section, html_page
from k3train.units import duration


def run_page(config: ReportConfig) -> str:
    folder = Path(config.run.dir).expanduser()
    history, settings = read_history(folder), folder / "config.yaml"
    sections = [
        Section("", _summary(history), markup=run_plots.loss(history) + run_plots.curves(history)),
        _depth_section(config),
        Section("Stages", "Losses are those of each stage's last step.", _stages(history)),
    ]
    if settings.exists():
        text = escape(settings.read_text("utf-8", errors="replace"))
        sections.append(
            Section("Settings", markup=f"<details><summary>config.yaml</summary><pre>{text}</pre></details>")
        )
    return html_page(folder.resolve().name, sections)


def _summary(history: History) -> str:
    seconds = np.nansum(np.diff(history["tokens"], prepend=0) / history["tokens_per_s"])
    text = f"{history['step'][-1]:,.0f} steps and {short(history['tokens'][-1])} tokens, "
    text += f"in about {duration(seconds)} of training."
    if scored := _last(history, "val_loss", slice(None)):
        text += f" The last held-out loss is {scored}, or {_last(history, 'val_bpb', slice(None))} bits per byte."
    if len(bad := history["step"][np.isnan(history["grad_norm"])]):
        text += f" Steps skipped for a gradient that was not finite: {len(bad):,}, from step {bad[0]:,.0f}."
    return text


def _stages(history: History) -> list[dict[str, str]]:
    starts, before = stage_starts(history), np.insert(history["tokens"], 0, 0)
    rows = []
    for stage in map(slice, starts, [*starts[1:], len(history["step"])]):
        first, last = history["step"][stage][[0, -1]]
        rows.append(
            {"stage": f"{history['stage'][stage.start]:.0f}", "row length": f"{history['seq_len'][stage.start]:,.0f}"}
            | {"steps": f"{first:,.0f} to {last:,.0f}", "tokens": short(before[stage.stop] - before[stage.start])}
            | {"loss": _last(history, "loss", stage), "held-out loss": _last(history, "val_loss", stage)}
            | {"bits per byte": _last(history, "val_bpb", stage)}
            | {"median tokens a second": short(float(np.median(history["tokens_per_s"][stage])))}
        )
    return rows


def _last(history: History, name: str, rows: slice) -> str:
    values = history.get(name, np.zeros(0))[rows]
    return "".join(f"{value:.4f}" for value in values[np.isfinite(values)][-1:])


def _depth_section(config: ReportConfig) -> Section:
    title = "Attention over depth"
    if config.depth is False:
        return Section(title, "Not measured: depth=false.")
    if not any(Path(config.run.dir).expanduser().glob("checkpoints/step-*")):
        return Section(title, "Not measured: the run has no checkpoint.")
    from k3train.report.depth import measure  # with torch, which the rest of the page does without

    try:
        depth = measure(config)
    except (UserError, OSError) as error:  # a run under way may prune the checkpoint while it is read
        print(f"Attention over depth was not measured. {error}")
        return Section(title, f"Not measured. {error}")
    text = f"Each sublayer's weights on its sources at step {depth.step:,}, over {depth.tokens:,} held-out tokens."
    return Section(title, text, markup=run_plots.heat_map(depth))
