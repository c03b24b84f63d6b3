"""Whole runs on several ranks: under torchrun, across nodes, restarted, and resumed on another layout."""

import shutil
import subprocess
import sys

import pytest

from k3train.train.loop import pretrain
from tests.ranks import free_port, on_ranks
from tests.support import ROOT, logged, tiny

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ALL_AXES = ["parallel.pp=2", "parallel.ep=2", "parallel.cp=2"]
RESULTS = ("step", "loss", "grad_norm", "val_loss")


def run_together(*commands):
    nodes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [node.communicate(timeout=400)[0] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()  # torchrun passes this on to its workers, which a kill would leave behind
    assert [node.returncode for node in nodes] == [0] * len(nodes)
    return outputs


def test_two_nodes_train_through_all_stages(corpus, tmp_path):
    launch = [*TORCHRUN, "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    settings = ["recipe=k3_tiny", "run.device=cpu", f"data.path={corpus}", f"run.dir={tmp_path}", *ALL_AXES]
    run_together(*([*launch, f"--node-rank={node}", ROOT / "launch/pretrain.py", *settings] for node in (0, 1)))
    assert logged(tmp_path, "step") == [(step,) for step in range(1, 21)]


def test_verify_reports_and_exits_with_success(corpus):
    settings = ["recipe=k3_tiny", "run.device=cpu", f"data.path={corpus}", "model.layers=2", "parallel.cp=2"]
    (output,) = run_together([*TORCHRUN, "--standalone", "--nproc-per-node=2", ROOT / "launch/verify.py", *settings])
    assert output.count("Equal to one process") == 1


DYING = """
import os, sys
from k3train.config.load import load_recipe
from k3train.train import loop, run

def lr(self, step, lr=run.Run.lr):
    if (step, os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (4, "1", "0"):
        self.saver.wait()
        os._exit(9)
    return lr(self, step)

run.Run.lr = lr
loop.pretrain(load_recipe(sys.argv[1:]))
"""


def test_torchrun_restarts_after_a_rank_dies(corpus, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    settings = ["recipe=k3_tiny", "run.device=cpu", f"data.path={corpus}", f"run.dir={tmp_path}", "model.layers=2"]
    launch = [*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", tmp_path / "dying.py"]
    (output,) = run_together([*launch, *settings, "checkpoint.every=2", "run.stop_step=5"])
    assert "resuming after step 2" in output and logged(tmp_path, "step") == [(step,) for step in range(1, 6)]


def test_a_run_moves_between_layouts(corpus, tmp_path):
    stages = "curriculum.stages=[{length:16,batch:128,tokens:256},{length:64,batch:192,tokens:384}]"

    def recipe(folder, *settings):
        shape = ["precision=fp64", "model.layers=4", "eval.tokens=200"]
        return tiny(f"data.path={corpus}", f"run.dir={tmp_path / folder}", stages, *shape, *settings)

    pretrain(recipe("alone"))
    on_ranks(8, pretrain, recipe("8", *ALL_AXES, "parallel.shard=0", "run.stop_step=1"))
    layouts = {1: [], 3: ["parallel.cp=[1,3]", "parallel.shard=0"], 4: ["parallel.ep=4", "parallel.shard=2"]}
    for ranks, settings in layouts.items():
        moved = shutil.copytree(tmp_path / "8", tmp_path / str(ranks))
        on_ranks(ranks, pretrain, recipe(moved, *settings))
        assert logged(moved, *RESULTS) == [
            pytest.approx(row, rel=1e-10) for row in logged(tmp_path / "alone", *RESULTS)
        ]
