"""Whole runs: stages, resuming, metrics and tracking."""

import fcntl
import gzip
import json
import math
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from k3train.errors import UserError
from k3train.train.batches import Work
from k3train.train.loop import pretrain
from k3train.train.setup import started
from k3train.train.trainer import Outcome, Trainer
from tests.ops.compare import needs_gpu
from tests.ranks import on_ranks
from tests.support import ROOT, logged, tiny

RESULTS = ("step", "loss", "grad_norm", "lr", "val_loss")


@pytest.fixture
def recipe(corpus, tmp_path):
    return lambda *settings: tiny(f"data.path={corpus}", f"run.dir={tmp_path}", *settings)


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    pretrain(tiny(f"data.path={corpus}", f"run.dir={folder}"))
    return folder


def saved(folder, step=20):
    files = (folder / "checkpoints" / f"step-{step}").glob("*.safetensors")
    return {name: x for file in files for name, x in load_file(file).items()}


def test_a_run_learns_through_all_four_stages(finished):
    rows = logged(finished)
    assert [row["seq_len"] for row in rows] == [16] * 12 + [32] * 4 + [64] * 2 + [128] * 2
    assert [(row["step"], row["tokens"]) for row in rows] == [(step, 256 * step) for step in range(1, 21)]
    assert [row["step"] for row in rows if "val_loss" in row] == [12, 16, 18, 20]
    assert rows[0]["loss"] == pytest.approx(math.log(272), abs=0.1) and rows[-1]["val_loss"] < 3
    assert rows[-1]["val_bpb"] == pytest.approx(rows[-1]["val_loss"] / math.log(2), rel=0.02)


def test_resuming_is_bit_identical(finished, recipe, tmp_path):
    for stop in (1, 12, 13, None):  # in warm-up, at a stage's end, and just after it
        pretrain(recipe(f"run.stop_step={stop or 'null'}"))
    assert logged(tmp_path, *RESULTS) == logged(finished, *RESULTS)
    expected = saved(finished)
    assert all(torch.equal(x, expected[name]) for name, x in saved(tmp_path).items())


def test_resuming_is_bit_identical_where_the_data_runs_out(recipe, tmp_path):
    """The store has ten tokens, and a step takes ten."""
    settings = [f"data.path={ROOT}/tests/data/stores/version-1", "curriculum.stages=[{length:5,batch:10,tokens:40}]"]
    pretrain(recipe(*settings, f"run.dir={tmp_path}/whole"))
    for stop in (1, 2, 4):
        pretrain(recipe(*settings, f"run.stop_step={stop}"))
    assert logged(tmp_path, *RESULTS) == logged(tmp_path / "whole", *RESULTS)


def test_resuming_restores_the_rounded_weights(recipe, tmp_path):
    settings = ("precision=bf16", "model.layers=2")
    pretrain(recipe(*settings, "run.stop_step=3", f"run.dir={tmp_path}/whole"))
    for stop in (2, 3):
        pretrain(recipe(*settings, f"run.stop_step={stop}"))
    assert logged(tmp_path, *RESULTS) == logged(tmp_path / "whole", *RESULTS)


def test_steps_take_the_scheduled_rate(recipe, tmp_path, monkeypatch):
    rates, update = [], Trainer.update
    monkeypatch.setattr(Trainer, "update", lambda self, outcome, lr: rates.append(lr) or update(self, outcome, lr))
    pretrain(recipe("run.stop_step=3", "model.layers=1"))
    assert rates == [row["lr"] for row in logged(tmp_path)] == pytest.approx([0.005, 0.01, 0.009932], rel=1e-4)


def test_throughput_and_mfu_count_useful_work_alone(recipe):
    with started(recipe()) as run:
        work = Work(*[0] * len(Work._fields))._replace(tokens=100, labels=90, pairs=700, text_bytes=90)
        row = run.row(1, Outcome(0, 0, 0, 0, work, apart={}), seconds=2)
    assert row["tokens_per_s"] == 50
    assert row["mfu"] == (100 * run.counts.token_flops + 700 * run.counts.pair_flops) / 2 / run.peak_flops


@needs_gpu
def test_cuda_graphs_change_nothing(recipe, tmp_path):
    """Across evaluations and changes of stage. Some sums on a GPU have no fixed order, hence the tolerance."""
    for graphs in (True, False):
        pretrain(
            recipe(
                "run.device=cuda",
                "model=k3_small",
                "optim.lr=1e-3",
                f"run.graphs={graphs}",
                f"run.dir={tmp_path}/{graphs}",
            )
        )
    names = ("step", "loss", "val_loss")
    assert logged(tmp_path / "True", *names) == [pytest.approx(r, rel=2e-3) for r in logged(tmp_path / "False", *names)]


def test_a_run_that_starts_anew_keeps_the_files_that_it_finds(recipe, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("old")
    (tmp_path / "config.yaml").write_text("mine")
    for stop in (1, 2):
        pretrain(recipe(f"run.stop_step={stop}", "model.layers=1"))
    assert [path.read_text() for path in sorted(tmp_path.glob("*-*"))] == ["mine", "old"] and len(logged(tmp_path)) == 2


def test_a_run_does_not_pass_for_one_with_settings_that_it_never_had(finished, recipe):
    refusals = {f"run.init_from={finished}": "did not start from", "optim.lr=0.1": "has finished.*optim.lr was"}
    for setting, message in refusals.items():
        with pytest.raises(UserError, match=message):
            pretrain(recipe(f"run.dir={finished}", setting))


def refusal_when_ranks_differ(recipe, setting, folder):
    if os.environ["RANK"] == "1" and setting == "seed":
        recipe.run.seed = 1
    os.chdir(folder / (os.environ["RANK"] if setting == "folder" else "0"))
    with pytest.raises(UserError) as refusal:
        pretrain(recipe)
    return str(refusal.value)


@pytest.mark.parametrize(("setting", "message"), [("seed", "run.seed was 0 and is now 1"), ("folder", "shared file")])
def test_ranks_must_share_their_settings_and_their_folder(recipe, tmp_path, setting, message):
    for rank in "01":
        (tmp_path / rank / "run").mkdir(parents=True)
    assert all(
        message in said for said in on_ranks(2, refusal_when_ranks_differ, recipe("run.dir=run"), setting, tmp_path)
    )


def test_a_run_starts_from_the_weights_of_another(finished, recipe, tmp_path):
    pretrain(recipe(f"run.init_from={finished}", "run.stop_step=1"))
    assert logged(tmp_path)[0]["loss"] < 3 < logged(finished)[0]["loss"]
    pretrain(recipe("run.stop_step=2"))
    pretrain(recipe(f"run.init_from={finished}/", "run.stop_step=3"))  # it is still the run that started there
    assert len(logged(tmp_path)) == 3


def test_steps_after_the_checkpoint_are_logged_once(finished, recipe, tmp_path):
    pretrain(recipe("run.stop_step=4", "checkpoint.every=2"))
    (tmp_path / "checkpoints/step-4").rename(tmp_path / "checkpoints/partial")  # as a kill during the save leaves it
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    pretrain(recipe("run.stop_step=5", "checkpoint.every=2"))
    assert logged(tmp_path, *RESULTS) == logged(finished, *RESULTS)[:5]
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-4", "step-5"]


def test_evaluation_leaves_training_as_it_was(finished, recipe, tmp_path):
    pretrain(recipe("run.stop_step=4", "eval.every=1"))
    assert logged(tmp_path, "loss") == logged(finished, "loss")[:4]


def test_ranks_share_one_folder_and_one_result(recipe, tmp_path):
    settings = ("precision=fp64", "model.layers=4", "eval.every=3")
    pretrain(recipe(*settings, "run.stop_step=3", f"run.dir={tmp_path}/alone"))
    on_ranks(3, pretrain, recipe(*settings, "run.stop_step=2", f"run.dir={tmp_path}/shared"))
    on_ranks(2, pretrain, recipe(*settings, "run.stop_step=3", f"run.dir={tmp_path}/shared"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "shared"]
    for shared, alone in zip(logged(tmp_path / "shared", *RESULTS), logged(tmp_path / "alone", *RESULTS), strict=True):
        assert shared == pytest.approx(alone, rel=1e-10)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.experts=6", "model.experts was 8 and is now 6"),
        ("curriculum.stages.3.length=256", "row lengths.* was .*128.* and is now .*256"),
        ("run.seed=1", "run.seed was 0 and is now 1"),
        ("data.held_out_tokens=0", "fingerprint .* was"),
        ("curriculum.stages.0.batch=128", "curriculum.stages.0.batch was 256 and is now 128"),
    ],
)
def test_another_run_does_not_resume_this_one(recipe, tmp_path, setting, message):
    pretrain(recipe("run.stop_step=1"))
    config = (tmp_path / "config.yaml").read_text()
    with pytest.raises(UserError, match=message):
        pretrain(recipe(setting))
    assert (tmp_path / "config.yaml").read_text() == config and len(logged(tmp_path)) == 1


def test_two_jobs_cannot_share_a_folder(recipe, tmp_path):
    with (tmp_path / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(UserError, match="Another job"):
            pretrain(recipe())


def test_a_run_of_non_finite_steps_stops_the_job(recipe, tmp_path):
    with pytest.raises(UserError, match="steps 1 to 3"):
        pretrain(recipe("model.init_std=1e30", "optim.max_skips=2"))
    assert logged(tmp_path, "grad_norm") == [(None,)] * 3


def test_chosen_steps_are_traced(recipe, tmp_path):
    pretrain(recipe("run.stop_step=2", "run.profile=[2]", "model.layers=1"))
    (trace,) = (tmp_path / "traces").iterdir()
    assert trace.name == "step-2-rank-0.json.gz"
    assert any(event["name"] == "aten::mm" for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])


def test_wandb_records_offline(recipe, tmp_path, capsys):
    pretrain(recipe("run.stop_step=2", "wandb.mode=offline"))
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"grad_norm" in record.read_bytes() and "wandb failed" not in capsys.readouterr().err


def fail(*args, **kwargs):
    raise ConnectionError("unreachable")


@pytest.mark.parametrize(
    ("mode", "wandb"),
    [
        ("offline", None),
        ("offline", SimpleNamespace(init=fail)),
        ("offline", SimpleNamespace(init=lambda **_: SimpleNamespace(log=fail))),
        ("online", SimpleNamespace(login=lambda prompt: prompt and pytest.fail("it prompted"))),
    ],
    ids=["not installed", "fails to start", "fails later", "no key"],
)
def test_training_outlives_a_failing_tracker(recipe, tmp_path, monkeypatch, capsys, mode, wandb):
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    pretrain(recipe("run.stop_step=2", f"wandb.mode={mode}"))
    assert logged(tmp_path, "step") == [(1,), (2,)] and "wandb failed" in capsys.readouterr().err
