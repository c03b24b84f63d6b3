"""Damage, full disks, kills, stop requests and old formats."""

import errno
import json
import math
import os
import shlex
import shutil
import signal
import time
from collections import Counter
from itertools import count
from pathlib import Path

import pytest

from k3train.config.load import load_recipe
from k3train.data.blocks import StageRows
from k3train.errors import UserError
from k3train.train import saving
from k3train.train.checkpoint import VERSION, open_checkpoint, saved_steps
from k3train.train.loop import pretrain
from k3train.train.trainer import Trainer
from tests.ranks import launched, on_ranks
from tests.support import ROOT, logged, tiny
from tests.train.kills import survive_kills


@pytest.fixture
def recipe(corpus, tmp_path):
    return lambda *settings: tiny(f"data.path={corpus}", f"run.dir={tmp_path}", "model.layers=2", *settings)


def flip_a_bit(file):
    file.write_bytes(file.read_bytes()[:-1] + bytes([file.read_bytes()[-1] ^ 1]))


DAMAGE = {
    "truncated": ("rank-00000.safetensors", lambda file: os.truncate(file, 1000)),
    "altered": ("rank-00000.safetensors", flip_a_bit),
    "missing": ("rank-00000.safetensors", Path.unlink),
    "stray": ("rank-00001.safetensors", Path.touch),
    "no manifest": ("manifest.json", Path.unlink),
    "cut manifest": ("manifest.json", lambda file: os.truncate(file, 100)),
    "edited manifest": ("manifest.json", lambda file: file.write_text(file.read_text().replace(": 2,", ": 3,", 1))),
}


@pytest.mark.parametrize(("name", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_named_and_the_checkpoint_before_is_resumed(recipe, tmp_path, capsys, name, damage):
    run = recipe("run.stop_step=2", "checkpoint.every=1")
    pretrain(run)
    losses = logged(tmp_path, "step", "loss")
    damage(tmp_path / "checkpoints/step-2" / name)
    pretrain(run)
    assert f"step-2/{name}" in capsys.readouterr().err
    assert logged(tmp_path, "step", "loss") == losses and open_checkpoint(tmp_path).step == 2
    assert len(list(tmp_path.glob("checkpoints/damaged-step-2-*"))) == 1


def test_a_run_never_starts_again_in_silence(recipe, tmp_path):
    pretrain(recipe("run.stop_step=1"))
    flip_a_bit(tmp_path / "checkpoints/step-1/rank-00000.safetensors")
    for _ in range(2):
        with pytest.raises(UserError, match=r"No checkpoint is whole: .*step-1/rank-00000"):
            pretrain(recipe())
    assert len(logged(tmp_path)) == 1


def test_a_full_disk_loses_nothing(recipe, tmp_path, monkeypatch):
    def run_out(tensors, file, metadata):
        file.write_bytes(b"the first part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    pretrain(recipe("run.stop_step=1"))
    with monkeypatch.context() as patches, pytest.raises(UserError, match=r"step-2 could not be saved: .*No space"):
        patches.setattr(saving, "save_file", run_out)
        pretrain(recipe("checkpoint.every=1", "checkpoint.keep=1"))
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-1"]
    pretrain(recipe("run.stop_step=3"))
    assert logged(tmp_path, "step") == [(1,), (2,), (3,)]


def test_a_save_holds_its_own_step_while_training_goes_on(recipe, tmp_path, monkeypatch):
    pretrain(recipe("run.stop_step=1", f"run.dir={tmp_path}/stopped"))
    save_file = saving.save_file

    def after_the_next_steps(*arguments):
        while len(logged(tmp_path)) < 3:
            time.sleep(0.01)
        save_file(*arguments)

    monkeypatch.setattr(saving, "save_file", after_the_next_steps)
    pretrain(recipe("run.stop_step=3", "checkpoint.milestones=[1]", "checkpoint.keep=1"))
    assert open_checkpoint(tmp_path, 1).manifest["files"] == open_checkpoint(tmp_path / "stopped").manifest["files"]


def test_the_newest_the_milestones_and_stage_ends_are_kept(recipe, tmp_path):
    pretrain(recipe("checkpoint.every=1", "checkpoint.milestones=[5]", "run.stop_step=15"))
    assert saved_steps(tmp_path) == [5, 12, 14, 15]


def test_what_was_saved_for_good_outlives_a_change_of_settings(recipe, tmp_path):
    stages = "curriculum.stages=[{{length:16,batch:64,tokens:{}}}]".format
    pretrain(recipe(stages(192), "checkpoint.milestones=[1]"))
    pretrain(recipe(stages(448), "checkpoint.every=1", "checkpoint.keep=1"))
    assert saved_steps(tmp_path) == [1, 3, 7]


def test_a_resume_prunes_only_what_both_launches_would(recipe, tmp_path):
    pretrain(recipe("checkpoint.every=1", "checkpoint.keep=100", "run.stop_step=2"))
    pretrain(recipe("checkpoint.every=1", "run.stop_step=4"))
    pretrain(recipe("checkpoint.every=1", "checkpoint.milestones=[3]", "run.stop_step=6"))
    assert saved_steps(tmp_path) == [1, 2, 3, 5, 6]


def test_pruning_leaves_links_alone(recipe, tmp_path):
    pretrain(recipe("run.stop_step=1"))
    (tmp_path / "checkpoints/step-1").rename(tmp_path / "moved")
    (tmp_path / "checkpoints/step-1").symlink_to(tmp_path / "moved")
    pretrain(recipe("run.stop_step=3", "checkpoint.every=1", "checkpoint.keep=1"))
    assert saved_steps(tmp_path) == [1, 3]


def test_metrics_outlive_an_editor_and_whatever_a_crash_leaves_after_them(recipe, tmp_path):
    pretrain(recipe("run.stop_step=2"))
    edited = b"\xef\xbb\xbf" + (file := tmp_path / "metrics.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n", 1)
    file.write_bytes(edited + b"\0\0\0\n")
    pretrain(recipe("run.stop_step=3"))
    assert file.read_bytes().startswith(edited) and json.loads(file.read_bytes()[len(edited) :])["step"] == 3


def test_the_advice_after_non_finite_steps_is_accepted(recipe, tmp_path, monkeypatch):
    settings, gradients = ("checkpoint.every=1", "optim.max_skips=1", "run.stop_step=5"), Trainer.gradients
    pretrain(recipe(*settings, "run.skip=[[1,1]]", "run.stop_step=2"))
    monkeypatch.setattr(Trainer, "gradients", lambda *given: gradients(*given)._replace(grad_norm=math.nan))
    with pytest.raises(UserError) as stop:
        pretrain(recipe(*settings, "run.skip=[[1,1]]"))
    monkeypatch.undo()
    pretrain(recipe(*settings, *shlex.split(str(stop.value).rstrip("."))[-1:]))
    assert [rate > 0 for (rate,) in logged(tmp_path, "lr")] == [False, True, False, False, True]


@pytest.mark.parametrize("stops", [(20, 40), (7, 23)], ids=["at the stage's end", "in mid-stage"])
def test_a_longer_stage_repeats_no_text(recipe, monkeypatch, stops):
    read, row = Counter(), StageRows.row

    def noted(rows, index):
        pieces = row(rows, index)
        read.update(place for start, size in zip(*pieces, strict=True) for place in range(start, start + size))
        return pieces

    monkeypatch.setattr(StageRows, "row", noted)
    for budget, stop in [*zip((20, 40), stops, strict=True), (60, 45), (60, 50)]:
        stages = f"curriculum.stages=[{{length:64,batch:512,tokens:{512 * budget}}}]"
        pretrain(recipe(stages, f"run.stop_step={stop}", "model.layers=1", "eval.tokens=0"))
    assert len(read) > 0.99 * 50 * 512 and max(read.values()) == 1


def test_kills_at_random_moments(tmp_path):
    survive_kills(3, tmp_path)


def test_a_longer_budget_and_a_new_mixture_are_accepted_and_recorded(tmp_path):
    """On the built-in corpus, which a budget of this size would otherwise make larger."""
    settings = [f"run.dir={tmp_path}", "model.layers=1"]
    pretrain(tiny(*settings, "run.stop_step=1"))
    changes = ["curriculum.stages.0.tokens=50000000", "curriculum.stages.1.mixture=[{source:stdlib}]"]
    pretrain(tiny(*settings, "run.stop_step=2", *changes))
    first, second = json.loads((tmp_path / "launches.json").read_text())
    assert (first["changes"], second["after_step"]) == ([], 1)
    assert second["changes"][0] == "curriculum.stages.0.tokens was 3072 and is now 50000000"
    assert second["changes"][1].startswith("curriculum.stages.1.mixture was []")


def test_skipped_batches_change_nothing(recipe, tmp_path):
    pretrain(recipe("run.stop_step=4", "run.skip=[[2,3]]", "checkpoint.milestones=[1,2,3]"))
    files = [open_checkpoint(tmp_path, step).manifest["files"] for step in (1, 2, 3, 4)]
    assert files[0] == files[1] == files[2] != files[3]
    with pytest.raises(UserError, match=r"run\.skip so far"):
        pretrain(recipe("run.skip=[[2,4]]"))


def pretrain_with_event(recipe, event):
    """The second rank meets the event during step 3."""
    gradients, steps = Trainer.gradients, count(1)

    def eventful(trainer, micros):
        if (next(steps), trainer.mesh.world.rank) == (3, 1):
            event(trainer)
        return gradients(trainer, micros)

    Trainer.gradients = eventful
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    pretrain(recipe)


def terminate(trainer):
    signal.raise_signal(signal.SIGTERM)


def warn(trainer):
    signal.raise_signal(signal.SIGUSR1)


def interrupt(trainer):
    signal.raise_signal(signal.SIGINT)


def hang_up(trainer):
    signal.raise_signal(signal.SIGHUP)


def leave_stop_file(trainer):
    Path(trainer.recipe.run.dir, "STOP").touch()


def poison(trainer):
    hook = trainer.parts[0].register_forward_hook(lambda _, __, loss: hook.remove() or loss * math.inf)


def hang(trainer):
    time.sleep(300)


@pytest.mark.parametrize("event", [terminate, warn, interrupt, hang_up, leave_stop_file])
def test_a_stop_request_on_one_rank_gives_one_save(recipe, tmp_path, event):
    on_ranks(2, pretrain_with_event, recipe(), event)
    assert saved_steps(tmp_path) == [3] == [len(logged(tmp_path))] and not (tmp_path / "STOP").exists()


def test_a_time_budget_gives_one_save(recipe, tmp_path):
    on_ranks(2, pretrain, recipe("run.minutes=1e-9"))
    assert saved_steps(tmp_path) == [1]


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(recipe, tmp_path):
    on_ranks(2, pretrain_with_event, recipe("run.stop_step=4", "checkpoint.milestones=[2,3]"), poison)
    assert [norm is None for (norm,) in logged(tmp_path, "grad_norm")] == [False, False, True, False]
    assert open_checkpoint(tmp_path, 2).manifest["files"] == open_checkpoint(tmp_path, 3).manifest["files"]


def hang_and_report(recipe, log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    pretrain_with_event(recipe, hang)


def test_a_hung_rank_is_reported_with_its_stack(recipe, tmp_path):
    with launched(2, hang_and_report, recipe("parallel.timeout=10"), tmp_path / "log") as (ranks, _):
        ranks[0].join(120)
        assert ranks[0].exitcode == 1
    assert " in hang\n" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_each_released_format_resumes(tmp_path, monkeypatch, version):
    """A run stopped after step 2, with the losses that its next steps had."""
    monkeypatch.chdir(ROOT)
    shutil.copytree(Path(__file__).with_name("runs") / f"version-{version}", tmp_path, dirs_exist_ok=True)
    expected = logged(tmp_path, "loss")
    pretrain(load_recipe([f"recipe={tmp_path}/config.yaml", f"run.dir={tmp_path}", "run.stop_step=4"]))
    assert len(expected) == 4 and logged(tmp_path, "loss") == [pytest.approx(row, rel=1e-4) for row in expected]
