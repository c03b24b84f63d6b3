"""Writes the page of a folder: a run's if it holds metrics, and a sweep's if it holds a table of runs."""

from pathlib import Path

from k3train.errors import require
from k3train.fitting.table import RUNS
from k3train.report.config import ReportConfig
from k3train.report.history import METRICS
from k3train.report.page import write
from k3train.report.run import run_page
from k3train.report.sweep import PAGE, sweep_page


def report(config: ReportConfig) -> Path:
    folder = Path(config.run.dir).expanduser()
    is_run = (folder / METRICS).is_file()
    require(
        is_run or (folder / RUNS).is_file(), f"{folder} has no {METRICS} or {RUNS}: name a run's or a sweep's folder."
    )
    page = Path(config.output or folder).expanduser()
    page = page if page.suffix.lower() in (".html", ".htm") else page / PAGE
    write(page, run_page(config) if is_run else sweep_page(folder))
    return page
