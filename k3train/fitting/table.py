"""Reads a CSV file of runs, as a sweep writes it or as a spreadsheet saves it."""

import csv
import io
import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from k3train.errors import UserError, require

RUNS = "runs.csv"  # the table in a folder
NEEDED = ("params", "tokens", "loss")
SEARCHED = ("lr", "batch")
FINISHED = ("", "finished", "done", "ok", "complete", "completed", "success", "succeeded")
SUMMARIES = ("total", "totals", "sum", "average", "mean")
SUFFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
MOST_RUNS, MOST_BYTES = 5000, 20_000_000


@dataclass
class Run:
    line: int
    cells: dict[str, str]
    params: float
    tokens: float
    loss: float  # nan if it has none
    flops: float
    budget: float  # 0 if it has none
    searched: dict[str, float]  # its learning rate and batch, where given
    left_out: str = ""  # why it is not in the law

    @property
    def name(self) -> str:
        return self.cells.get("name") or f"line {self.line}"

    @property
    def variant(self) -> str:
        return self.cells.get("variant") or "all"

    @property
    def setting(self) -> tuple[float | str, ...]:
        """What tells it from its rivals in a search. A cell that is no number, such as 512x2048, counts as written."""
        return tuple(self.searched.get(name) or self.cells.get(name, "") for name in SEARCHED)

    def among(self, names: list[str]) -> bool:
        """By its name or its line. Where names are numbers, a number is a name."""
        return self.name in names or (str(self.line) in names and not self.name.isdecimal())


def read_runs(path: Path) -> list[Run]:
    require(path.is_file(), f"{path} is not a file: name a CSV file of runs, or a sweep's folder.")
    require(path.stat().st_size <= MOST_BYTES, f"{path} is over {MOST_BYTES // 10**6} MB: give one row for each run.")
    try:
        rows = _rows(path.read_text("utf-8-sig", errors="replace"), path)
    except (csv.Error, OSError) as error:
        raise UserError(f"{path} cannot be read ({error}): give a readable CSV file.") from None
    require(0 < len(rows) <= MOST_RUNS, f"{path} has {len(rows)} runs: give 1 to {MOST_RUNS}, one in each row.")
    # No loss reaches a thousand, so the losses show which mark is the decimal one.
    commas = sum(("," in cells["loss"]) - ("." in cells["loss"]) for cells in rows.values())
    return [_run(line, cells, "," if commas > 0 else ".", f"{path}, line {line}") for line, cells in rows.items()]


def _rows(text: str, path: Path) -> dict[int, dict[str, str]]:
    """The cells of each row below the header, by line number and then by column name in lower case."""
    for separator in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        headers = ([cell.strip().lower() for cell in row] for row in islice(reader, 50))
        if header := next((names for names in headers if set(NEEDED) <= set(names)), None):
            break
    else:
        raise UserError(
            f"{path} has no header with params, tokens and loss: name its columns so, and save it as CSV UTF-8."
        )
    twice = [name for name in header if name and header.count(name) > 1]
    require(not twice, f"{path} has more than one column named {min(twice, default='')}: rename or remove one.")
    rows, labels = {}, {}
    for row in reader:
        row = [normalize("NFKC", cell).strip() for cell in row]
        require(
            not any(row[len(header) :]),
            f"{path}, line {reader.line_num} has more cells than the header: quote values that hold {separator!r}.",
        )
        cells = {name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name}
        # Blank rows, notes and a repeated header hold no number where a run has them.
        if any(re.match(r"\W*\d", cells[name]) for name in NEEDED):
            rows[reader.line_num], labels[reader.line_num] = cells, row[0].lower().rstrip(":")
    # A variant, as of pooling, may well be called mean or sum. It has several runs, and a summary is one row.
    variants = {label for label, count in Counter(labels.values()).items() if count > 1 and header[0] == "variant"}
    return {line: cells for line, cells in rows.items() if labels[line] not in SUMMARIES or labels[line] in variants}


def _run(line: int, cells: dict[str, str], decimal: str, place: str) -> Run:
    def number(column: str, least: float) -> float:
        text = cells[column]
        value = _number(text, ("," if "," in text else ".") if column == "loss" else decimal)
        require(least < value < 1e40, f"{place}: {column} is '{text}': write a number above {least:g}, in full.")
        return value

    params, tokens = number("params", 100), number("tokens", 100)
    flops = number("flops", 10_000) if cells.get("flops") else 6 * params * tokens
    budget = number("budget", 10_000) if cells.get("budget") else 0
    searched = {name: value for name in SEARCHED if (value := _number(cells.get(name, ""), decimal)) > 0}
    scored = re.match(r"(?!#).*\d", cells["loss"])  # a spreadsheet's errors, such as #DIV/0!, begin with #
    run = Run(line, cells, params, tokens, number("loss", 0) if scored else math.nan, flops, budget, searched)
    if (status := cells.get("status", "")).lower() not in FINISHED:
        run.left_out = status
    elif not scored:
        run.left_out = f"diverged or unfinished: its loss is {cells['loss'] or 'empty'}"
    return run


def _number(text: str, decimal: str) -> float:
    """Such as 1,234,567.8, 1.2e6 or 1.2M, or else nan. The file's `decimal` mark settles the likes of 1,234."""
    for mark, other in [(".", ","), (",", ".")][:: 1 if decimal == "." else -1]:
        group = f"[\\s_'\u2019{other}]"
        whole = rf"\d*|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}}"
        found = re.fullmatch(rf"['+]?({whole})(?:[{mark}](\d*))?(e[-+]?\d+)?\s*([kmbgt]?)", text.lower())
        if found and (found[1] or found[2]):
            return float(f"{re.sub(group, '', found[1])}.{found[2] or 0}{found[3] or ''}") * SUFFIXES[found[4]]
    return math.nan
