"""Sweeps that really train: ladders, kills, divergence and Slurm."""

import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from itertools import islice, pairwise

import pytest

from k3train.errors import UserError
from k3train.scaling import records
from k3train.scaling.config import load_sweep
from k3train.scaling.ladder import climb
from k3train.scaling.slurm import Slurm
from k3train.scaling.sweep import sweep
from k3train.train.checkpoint import saved_steps
from k3train.train.loop import pretrain
from k3train.train.trainer import Trainer
from tests.scaling.sweeps import arguments, grid_of, table
from tests.support import ROOT, logged

FIGURES = "step", "loss", "grad_norm", "lr", "val_loss"
SBATCH = """#!/bin/sh
cp "$1" "$0.job" && echo "$1" >> "$0.calls"
export SLURM_ARRAY_JOB_ID=7 SLURM_NTASKS=1 SLURM_JOB_NUM_NODES=1 SLURM_NODEID=0 SLURM_PROCID=0 SLURM_LOCALID=0
for task in 0 1; do SLURM_JOB_ID=7$task SLURM_ARRAY_TASK_ID=$task bash "$0.job"; done >"$0.log" 2>&1 &
echo Submitted batch job 7
"""
SRUN = '#!/bin/sh\nwhile [ "$2" != -u ]; do shift; done\nexec "$@"\n'
SACCT = '#!/bin/sh\necho "JobID|State|NodeList"\necho "7_[0-1]|$(cat "$0.state")|here"\n'


def test_a_branch_is_bit_for_bit_the_run_that_its_recipe_makes_alone(corpus, tmp_path):
    (ladder,) = grid_of(corpus, tmp_path, "branch=true", "tokens=[320,640,960]").ladders()
    assert climb(ladder, ranks=1, keep_checkpoints=True) is None
    for shorter, point in pairwise(ladder):
        assert f"resuming after step {shorter.fork}" in " ".join((point.folder / "log.txt").read_text().split())
        pretrain(replace(point.recipe, run=replace(point.recipe.run, dir=str(alone := tmp_path / point.name))))
        assert logged(alone, *FIGURES) == logged(point.folder, *FIGURES)
        assert records.result(point)["loss"] == logged(alone)[-1]["val_loss"]
    assert [saved_steps(point.folder) for point in ladder] == [[5], [10], [15]]


def test_a_killed_sweep_repeats_no_point_and_goes_on_past_one_that_diverges(corpus, tmp_path):
    given = arguments(corpus, tmp_path, "variants=[k3,'model.init_std=1e30']", "tokens=[640,2560]", "branch=true")
    first, second = tmp_path / "points/k3-w32-10steps", tmp_path / "points/k3-w32-40steps"
    with subprocess.Popen([sys.executable, ROOT / "launch/sweep.py", *given]) as job:
        while job.poll() is None and not ((second / "launches.json").exists() and len(logged(second)) > 12):
            time.sleep(0.02)
        job.kill()
    before = {file: file.read_bytes() for file in first.glob("*.*")}
    sweep(load_sweep(given))
    assert before == {file: file.read_bytes() for file in before} and first / "result.json" in before
    assert logged(second, "step") == [(step,) for step in range(1, 41)]
    assert [row["status"] for row in table(tmp_path).values()] == ["finished"] * 2 + ["diverged"] * 2
    for folder in (first, second):
        last = logged(folder)[-1]
        assert last["lr"] == pytest.approx(0.0012) and float(table(tmp_path)[folder.name]["loss"]) == last["val_loss"]
    assert (tmp_path / "report.html").exists()
    for change, message in {
        "optim.momentum=0.5": "momentum was 0.95",
        "data.held_out_tokens=999": "other data",
    }.items():
        with pytest.raises(UserError, match=message):
            sweep(load_sweep([*given, change]))


def test_points_of_any_seed_and_batch_are_scored_on_the_same_text(corpus, tmp_path, monkeypatch):
    scored, score = [], Trainer.score

    def noting(trainer, micros):
        scored.append([micro.columns.tolist() for micro in micros])
        return score(trainer, micros)

    monkeypatch.setattr(Trainer, "score", noting)
    for ladder in grid_of(corpus, tmp_path, "tokens=[128]", "seeds=[0,1]", "batches=[1,2]").ladders():
        assert climb(ladder, ranks=1, keep_checkpoints=False) is None and not saved_steps(ladder[0].folder)
    assert len(scored) == 4 and all(text == scored[0] for text in scored)


def test_slurm_gets_one_array_and_a_restarted_sweep_finds_it_again(corpus, tmp_path, monkeypatch):
    submitit = pytest.importorskip("submitit")
    (tools := tmp_path / "bin").mkdir()
    for name, text in {"sbatch": SBATCH, "srun": SRUN, "sacct": SACCT, "sacct.state": "PENDING"}.items():
        (tools / name).write_text(text)
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    monkeypatch.setattr("k3train.scaling.slurm.SECONDS_BETWEEN_LOOKS", 0.1)
    grid = grid_of(corpus, tmp_path / "out", "tokens=[128]", "seeds=[0,1]", "slurm.partition=small", "run.device=auto")
    ladders = grid.ladders()
    assert not any(islice(Slurm(grid).run(ladders), 3000))
    assert all(records.result(point) for (point,) in ladders)
    (script,) = (tools / "sbatch.calls").read_text().split()
    assert all(
        option in (tools / "sbatch.job").read_text() for option in ("--array=0-1", "=small", "--gpus-per-node=1")
    )

    shutil.rmtree(tmp_path / "out/points")  # as if the jobs were still queued
    for file in (tmp_path / "out/slurm").glob("*_result.pkl"):
        file.unlink()
    again = Slurm(grid).run(ladders)
    assert next(again) == [] and (tools / "sbatch.calls").read_text().split() == [script]
    (tools / "sacct.state").write_text("CANCELLED")
    submitit.SlurmJob.watcher.update()
    assert [ladder for ladder, _ in next(again)] == ladders
