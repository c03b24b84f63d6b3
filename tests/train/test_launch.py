"""The command line."""

import subprocess
import sys

import pytest

from k3train.config.load import load_recipe
from k3train.config.manual import manual
from k3train.errors import UserError
from k3train.train.loop import pretrain
from tests.support import ROOT, logged

SCRIPT = ROOT / "launch/pretrain.py"


def python(*arguments, cwd):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("optim.lrr=1", r"optim.lrr is not a setting. Did you mean optim.lr\?"),
        ("+optim.lrr=1", r"Did you mean optim.lr\?"),
        ("lr=1", r"Did you mean optim.lr\?"),
        ("modl.hidden=8", r"Did you mean model\?"),
        ("curriculum.stages.0.lenght=8", r"Did you mean curriculum.stages.0.length\?"),
        ("curriculum.stages=[{length:8}]", "curriculum.stages.0.tokens has no value"),
        ("recipe=k3_huge", "recipe=k3_huge is not known: use one of .*k3_small"),
        ("model=k3_huge", "k3_huge is not known: use one of .*k3_small"),
        ("model=null", "take the name of a recipe"),
        ("model.hidden=wide", "model.hidden.*'wide'"),
        ("model.hidden=0", "model.hidden=0 is too small"),
        ("model.top_k=8", "model.top_k=8 must be below model.experts=8"),
        ("model.vocab=100", "257 kinds of token.*model.vocab=100"),
        ("optim.lr=nan", "optim.lr=nan"),
        ("curriculum.stages.0.length=33", r"not a multiple of its length \(33\)"),
        ("precision=fp16", "precision=fp16 is not known"),
        ("data.path=no such, (päth)", r"no such, \(päth\) does not exist"),
        ("data.path=empty", "empty"),
        ("model=k3_2p8t", "GiB"),
        ("recipe=k3_2p8t", "does not divide the 1 ranks"),
        ("run.init_from=nowhere", "run.init_from=nowhere is not a folder"),
        ("--lr=3", "no dashes"),
        ("run.profile=2", "in brackets"),
        ("checkpoint.milestones=[[2]]", r"checkpoint.milestones holds \[2\]"),
        ("parallel.timeout=inf", "parallel.timeout=inf is out of range"),
        ("run.profile=[2,,]", "cannot be read"),
        ("curriculum.stages.0.tokens=1e6", "1_000_000"),
        ("verbose", "write each as name=value"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(corpus, tmp_path, monkeypatch, setting, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=message):
        pretrain(load_recipe(["recipe=k3_tiny", f"data.path={corpus}", setting]))
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("path", ["[x]/a", "a\\", "it's, (a) ü=1", "007"])
def test_any_path_is_taken_as_typed(path):
    assert load_recipe(["recipe=k3_tiny", f"run.dir={path}"]).run.dir == path


def test_a_shape_that_the_kernels_do_not_take_is_named():
    with pytest.raises(UserError, match=r"model\.latent=20: make it a multiple of 8"):
        load_recipe(["recipe=k3_tiny", "model.latent=20"]).model.check_kernel_limits()


def test_a_mistake_is_one_line_and_no_traceback(tmp_path):
    result = python(SCRIPT, "recipe=k3_tiny", "optim.lrr=1", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (1, "error: optim.lrr is not a setting. Did you mean optim.lr?\n")


def test_help_does_not_import_torch(tmp_path):
    result = python("-X", "importtime", "-m", "k3train", "pretrain", "--help", cwd=tmp_path)
    assert result.returncode == 0 and "recipe=k3_small" in result.stdout and "torch" not in result.stderr


def test_a_users_recipe_extends_a_shipped_one(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [recipe/k3_tiny, _self_]\noptim: {lr: 0.003}\n")
    recipe = load_recipe([f"recipe={tmp_path}/mine.yaml", "model.layers=2"])
    assert (recipe.optim.lr, recipe.model.hidden, recipe.model.layers, recipe.run.dir) == (0.003, 32, 2, "runs/mine")


def test_a_runs_config_is_a_recipe(corpus, tmp_path):
    recipe = load_recipe(["recipe=k3_tiny", f"data.path={corpus}", f"run.dir={tmp_path}", "run.stop_step=1"])
    pretrain(recipe)
    assert load_recipe([f"recipe={tmp_path}/config.yaml"]) == recipe


def test_torchrun_trains_on_the_built_in_corpus(tmp_path):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(*launcher, SCRIPT, "recipe=k3_tiny", "run.device=cpu", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("installed Python source") == 1 and "MFU" in result.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert logged(tmp_path / "runs/k3_tiny", "step") == [(step,) for step in range(1, 21)]


def test_the_settings_page_is_current():
    assert (ROOT / "docs/settings.md").read_text() == manual()
