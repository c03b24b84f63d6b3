"""What a sweep's folder stores: sweep.json, a result.json for each finished point, and the table runs.csv."""

import csv
import fcntl
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from k3train.errors import UserError, require
from k3train.files import replace_file, set_aside
from k3train.fitting.table import RUNS
from k3train.model.counts import count
from k3train.scaling.grid import Point
from k3train.train.checkpoint import saved_steps
from k3train.train.identity import changes

VERSION = 1
MANIFEST, RESULT = "sweep.json", "result.json"
Record = dict[str, Any]


def read(file: Path) -> Record:
    """Empty if there is no such file."""
    try:
        record = json.loads(file.read_bytes())
        newer = record.pop("version") > VERSION
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{file} is damaged: restore it, or delete its folder to do that work again.") from None
    require(not newer, f"{file} is from a newer k3train: upgrade to use it.")
    return record


def write(file: Path, record: Record) -> None:
    replace_file(file, json.dumps({"version": VERSION} | record, indent=1))


def result(point: Point) -> Record:
    return read(point.folder / RESULT)


@contextmanager
def locked(file: Path, wait: bool) -> Iterator[None]:
    """The system frees the lock however this process ends."""
    with file.open("a") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise UserError(f"Another sweep is running in {file.parent}: stop it, or set another output.") from None
        yield


def require_unchanged(point: Point) -> None:
    """Work that was done under other settings must not pass for this point's."""
    file = point.folder / "config.yaml"
    if file.exists() and (result(point) or saved_steps(point.folder)):
        before = yaml.load(file.read_bytes(), yaml.CSafeLoader)
        changed = changes(_mathematics(before), _mathematics(asdict(point.recipe)))
        require(
            not changed,
            f"{point.folder} was trained with other settings: {'; '.join(changed)}. Undo that, or set another output.",
        )


def _mathematics(recipe: Record) -> Record:
    kept = {name: recipe[name] for name in ("model", "optim", "curriculum", "precision")}
    run = {name: recipe["run"][name] for name in ("seed", "init_from", "skip")}
    return kept | {"run": run, "eval": {"tokens": recipe["eval"]["tokens"]}}


def write_table(folder: Path, points: Sequence[Point], failures: Mapping[str, str]) -> None:
    rows = [_row(point, result(point), "failed" if point.name in failures else "pending") for point in points]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    file, lines = folder / RUNS, set(text.getvalue().encode().splitlines())
    before = file.read_bytes().splitlines() if file.exists() else []
    if any(line not in lines and not line.endswith((b",pending", b",failed")) for line in before):
        print(f"{RUNS} had edits, or results that this sweep lacks. That table is now {set_aside(file)}", flush=True)
    replace_file(file, text.getvalue())


def _row(point: Point, outcome: Record, otherwise: str) -> Record:
    recipe, counts = point.recipe, count(point.recipe.model)
    return {
        "name": point.name,
        "variant": point.line.variant,
        "width": recipe.model.hidden,
        "params": counts.active,
        "total_params": counts.parameters,
        "tokens": point.tokens,
        "flops": f"{point.flops:.6g}",
        "budget": point.budget and f"{point.budget:g}",
        "lr": f"{recipe.optim.lr:g}",
        "batch": recipe.curriculum.stages[0].batch,
        "seed": recipe.run.seed,
        "steps": point.steps,
        "loss": outcome.get("loss"),
        "bpb": outcome.get("bpb"),
        "status": outcome.get("status", otherwise),
    }
