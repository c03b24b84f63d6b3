"""Trains the points of a ladder in turn, each from where the one before began to decay, and records their results."""

import json
import shutil
import signal
import subprocess
import sys
import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict
from statistics import fmean

from omegaconf import OmegaConf

from k3train.errors import UserError, require
from k3train.report.history import METRICS
from k3train.scaling import records
from k3train.scaling.grid import Ladder, Point
from k3train.scaling.records import Record
from k3train.train.checkpoint import saved_steps, step_folder
from k3train.train.loop import pretrain
from k3train.train.series import free_memory, reached_end

LOG = "log.txt"
RELAPSE = 1.2  # a training loss that ends this many times above its best has diverged


def climb(ladder: Ladder, ranks: int, keep_checkpoints: bool) -> str | None:
    """Why it could not be finished, or None. Finished points are passed over."""
    for point in ladder:
        point.folder.mkdir(parents=True, exist_ok=True)
    with records.locked(ladder[-1].folder / ".ladder", wait=True):  # a killed sweep's worker may still be saving
        for index, point in enumerate(ladder):
            if records.result(point):
                continue
            with (point.folder / LOG).open("a", 1, "utf-8") as log, redirect_stdout(log), redirect_stderr(log):
                try:
                    _branch(point, ladder[:index])
                    records.write(point.folder / records.RESULT, _train(point, ranks))
                except Exception as error:
                    traceback.print_exc()
                    return f"{(str(error).strip() or repr(error)).splitlines()[0]} See {log.name}"
            free_memory()
        for point in ladder:
            kept = {point.steps, *point.recipe.checkpoint.milestones} - {point.fork}
            for step in set(saved_steps(point.folder)) - (kept if keep_checkpoints else set()):
                shutil.rmtree(step_folder(point.folder, step))
    return None


def _branch(point: Point, shorter: Ladder) -> None:
    """Gives a new point the history that it shares with a shorter one, so that it resumes from there."""
    sources = [other for other in shorter if other.fork in saved_steps(other.folder)]
    if sources and not saved_steps(point.folder):
        source, partial = sources[-1], point.folder / "checkpoints" / "partial"
        shutil.copyfile(source.folder / METRICS, point.folder / METRICS)
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(step_folder(source.folder, source.fork), partial)
        partial.rename(step_folder(point.folder, source.fork))


def _train(point: Point, ranks: int) -> Record:
    try:
        if ranks == 1:
            pretrain(point.recipe)
        else:
            _torchrun(point, ranks)
    except UserError:
        last = [row["grad_norm"] for row in _metrics(point)[-point.recipe.optim.max_skips - 1 :]]
        if last == [None] * (point.recipe.optim.max_skips + 1):
            return {"status": "diverged"}
        raise
    require(reached_end(point.recipe), "It was asked to stop, and has saved.")
    rows = _metrics(point)
    if diverged(rows, from_scratch=not point.recipe.run.init_from):
        return {"status": "diverged"}
    return {"status": "finished", "loss": rows[-1]["val_loss"], "bpb": rows[-1]["val_bpb"]}


def diverged(rows: list[Record], from_scratch: bool = True) -> bool:
    """Whether a run ended no better than random weights, or well above the best tenth of its last stage."""
    first, last = rows[0], rows[-1]
    if first["loss"] is None or last["val_loss"] is None:  # not finite
        return True
    losses = [row["loss"] for row in rows if row["stage"] == last["stage"] and row["loss"] is not None]
    size = max(len(losses) // 10, 10)
    means = [fmean(losses[end - size : end]) for end in range(len(losses), size - 1, -size)] or [0.0]
    return (from_scratch and last["val_loss"] >= first["loss"]) or means[0] > RELAPSE * min(means)


def _metrics(point: Point) -> list[Record]:
    file = point.folder / METRICS
    return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []


def _torchrun(point: Point, ranks: int) -> None:
    OmegaConf.save(asdict(point.recipe), recipe := point.folder / "point.yaml")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "k3train", "pretrain", f"recipe={recipe}"]
    with subprocess.Popen(command, stdout=sys.stdout, stderr=sys.stdout) as job:
        before = signal.signal(signal.SIGTERM, lambda *_: job.terminate())
        job.wait()
        signal.signal(signal.SIGTERM, before)
    require(not job.returncode, f"torchrun ended with code {job.returncode}.")
