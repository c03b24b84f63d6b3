"""The report of a sweep, or of any table of runs: fit.json, the plots, one page, and a summary in the terminal."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from k3train import plots
from k3train.errors import UserError
from k3train.fitting.config import FitConfig
from k3train.fitting.fitted import Estimate
from k3train.fitting.study import Study, analyse
from k3train.fitting.table import RUNS, Run
from k3train.report import findings, sweep_plots
from k3train.report.page import Section, html_page, show, write
from k3train.report.record import record

FIT, FORECASTS, PAGE = "fit.json", "forecast.json", "report.html"


def publish(config: FitConfig, study: Study | None = None) -> Study:
    """Write everything into `config.output`. A table that gives no law gets a page that says why."""
    study, folder = study or analyse(config), Path(config.output).expanduser()
    html, figures = _page(study)
    for name, figure in figures.items():
        if figure:
            write(folder / name, plots.image(figure, "png"))
        elif (folder / FIT).exists():  # then the plot is of an earlier table
            (folder / name).unlink(missing_ok=True)
    write(folder / FIT, json.dumps(record(study), indent=1) + "\n")
    write(folder / PAGE, html)
    show(findings.sections(study))
    print(f"Wrote {folder / FIT} and {folder / PAGE}")
    return study


def sweep_page(folder: Path) -> str:
    """From the folder's table as it is now, with the settings of its last fit."""
    config = FitConfig(str(folder / RUNS), str(folder))
    try:
        saved = FitConfig(**json.loads((folder / FIT).read_bytes())["settings"]) if (folder / FIT).exists() else config
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{folder / FIT} is damaged: delete it, or fit again.") from None
    return _page(analyse(replace(saved, runs=config.runs)))[0]


def _page(study: Study) -> tuple[str, dict[str, Any]]:
    forecasts = _forecasts(study.path.with_name(FORECASTS))
    figures = {
        "law.png": sweep_plots.law(study, forecasts),
        "isoflop.png": sweep_plots.isoflop(study),
        "search.png": sweep_plots.searches(study),
        "gaps.png": sweep_plots.gaps(study),
    }
    images = {name: plots.inline(axes, Path(name).stem) if axes else "" for name, axes in figures.items()}
    checked = [
        {"variant": run["variant"]}
        | findings.sized(run["params"], run["tokens"], run["flops"])
        | findings.outcome(Estimate(run["predicted"], run["low"], run["high"]), run.get("loss"))
        for run in forecasts
    ]
    flops, left_out = sum(run.flops for run in study.runs), sum(bool(run.left_out) for run in study.runs)
    sections = [
        Section("", f"{len(study.runs)} runs, {left_out} of them left out; {plots.scientific(flops)} FLOPs in all."),
        Section("", markup="".join(images.values())),
        *([Section("Forecasts made before their runs", rows=checked)] if checked else []),
        *findings.sections(study),
        Section("Runs", rows=[_row(run) for run in study.runs]),
    ]
    name = study.path.absolute().parent.name if study.path.name == RUNS else study.path.stem
    return html_page(f"Scaling: {name}", sections), figures


def _row(run: Run) -> dict[str, str]:
    """What the fit read, then the table's other columns as they stand."""
    read = {"line": str(run.line), "name": run.cells.get("name", ""), "variant": run.cells.get("variant", "")}
    read |= {"params": f"{run.params:,.0f}", "tokens": f"{run.tokens:,.0f}", "flops": plots.scientific(run.flops)}
    read |= {"loss": f"{run.loss:.4f}" if run.loss > 0 else run.cells["loss"], "left out": run.left_out}
    return read | {name: cell for name, cell in run.cells.items() if name not in read}


def _forecasts(file: Path) -> list[dict[str, Any]]:
    """Those that a sweep wrote down beside its table."""
    needed = ("variant", "params", "tokens", "flops", "predicted", "low", "high")
    try:
        runs = json.loads(file.read_bytes())["forecasts"] if file.exists() else []
        return [{name: run[name] for name in needed} | {"loss": run.get("loss")} for run in runs]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{file} is not a sweep's forecasts: move it away from the table.") from None
