"""The size dial, variants and --multirun."""

from dataclasses import asdict, replace
from itertools import pairwise

import pytest

from k3train.config.dial import WIDTHS, dial
from k3train.config.load import load_recipe
from k3train.config.model import ModelConfig
from k3train.config.multirun import load_multirun
from k3train.data import TokenStore
from k3train.errors import UserError
from k3train.model.counts import count
from k3train.scaling.config import load_sweep
from k3train.train.checkpoint import open_checkpoint
from k3train.train.identity import require_same_run
from k3train.train.loop import pretrain
from k3train.train.saved_weights import saved_recipe
from k3train.train.series import in_turn
from tests.support import ROOT, logged

SHORT = ["recipe=k3_tiny", "model.layers=2", "run.device=cpu", "curriculum.stages=[{length:16,batch:32,tokens:64}]"]


def test_every_width_fits_the_kernels_and_is_larger_than_the_last():
    models = [ModelConfig(vocab=272, **dial(width)["model"]) for width in WIDTHS]
    for model in models:
        model.check_kernel_limits()
    active = [count(model).active for model in models]
    assert active[0] < 1e6 and all(small < large for small, large in pairwise(active))
    for width, size in list(zip(WIDTHS, active, strict=True))[2:]:
        (stage,) = dial(width)["curriculum"]["stages"]
        assert 12 < stage["tokens"] / size < 28 and stage["batch"] % stage["length"] == 0


def test_the_last_width_is_k3():
    assert dial(7168)["model"].items() <= asdict(load_recipe(["recipe=k3_2p8t"]).model).items()


def test_the_dial_overrides_a_recipe_and_yields_to_variants_and_settings(tmp_path):
    recipe = load_recipe(["model.layers=6", "variant=k2", "width=128", "recipe=k3_proxy"])
    assert (recipe.model.vocab, recipe.model.hidden, recipe.model.latent, recipe.model.mixers) == (
        8192,
        128,
        None,
        "M" * 6,
    )
    assert (recipe.optim.balance, recipe.run.dir) == ("sign", "runs/k3_proxy-width-128-k2")
    (tmp_path / "mine.yaml").write_text("model: {experts: 9}\n")
    assert load_recipe(["width=64", f"variant={tmp_path}/mine.yaml"]).model.experts == 9


def test_a_variant_is_not_taken_for_a_file_of_its_name_beside_the_recipe(tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "mine.yaml").write_text("defaults: [recipe/k3_tiny]\n")
    (tmp_path / "other/mine.yaml").write_text("model: {experts: 9}\n")
    with pytest.raises(UserError, match="rename one"):
        load_recipe([f"recipe={tmp_path}/mine.yaml", f"variant={tmp_path}/other/mine.yaml"])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("width=100", "multiple of 32"),
        ("width=1M", "whole number"),
        ("width=0", "not on the dial"),
        ("variant=k1", "k2"),
    ],
)
def test_a_wrong_width_or_variant_is_explained(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe(["width=64", setting])


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [("recipe", "a.yaml", "defaults: "), ("recipe", "a.yml", "rename it to a.yaml"), ("sweep", "a.yaml", "settings: ")],
)
def test_a_file_in_the_wrong_form_is_explained(tmp_path, kind, name, message):
    (tmp_path / name).write_text("optim: {lr: 0.003}\n")
    with pytest.raises(UserError, match=message):
        (load_recipe if kind == "recipe" else load_sweep)([f"{kind}={tmp_path / name}"])


def test_multirun_takes_every_combination_in_hydras_grammar():
    recipes = load_multirun(["-m", "width=32", "run.seed=range(2)", "run.skip=[[1,2]],[]", "run.dir=my runs/é(1)"])
    assert [(r.run.seed, r.run.skip) for r in recipes] == [(0, [[1, 2]]), (0, []), (1, [[1, 2]]), (1, [])]
    assert len({r.run.dir for r in recipes}) == 4 and all(
        r.run.dir.startswith("my runs/é(1)/run.seed=") for r in recipes
    )
    for values, message in {"interval(0,1)": "lists no values", "range(1000000000)": "over 1,000 runs"}.items():
        with pytest.raises(UserError, match=message):
            load_multirun(["-m", "width=32", f"run.seed={values}"])


def test_multirun_goes_on_after_a_failure_and_matches_a_single_run(corpus, tmp_path):
    settings = [*SHORT, f"data.path={corpus}"]
    with pytest.raises(UserError, match=r"failed.*vocab=8\.$"):
        in_turn(load_multirun([*settings, "model.vocab=8,272", f"run.dir={tmp_path}"]))
    pretrain(load_recipe([*settings, f"run.dir={tmp_path}/alone"]))
    assert logged(tmp_path / "model.vocab=272", "loss") == logged(tmp_path / "alone", "loss")


def test_a_stop_ends_the_whole_multirun(corpus, tmp_path):
    in_turn(load_multirun([*SHORT, f"data.path={corpus}", "run.seed=0,1", "run.minutes=1e-9", f"run.dir={tmp_path}"]))
    assert [folder.name for folder in tmp_path.iterdir()] == ["run.seed=0"]


def test_a_setting_that_an_old_checkpoint_lacks_had_its_default():
    checkpoint = open_checkpoint(ROOT / "tests/train/runs/version-1")
    store, recipe = TokenStore(ROOT / "tests/data/stores/version-1"), saved_recipe(checkpoint)
    require_same_run(checkpoint, recipe, store)
    with pytest.raises(UserError, match=r"model\.mtp was False"):
        require_same_run(checkpoint, replace(recipe, model=replace(recipe.model, mtp=True)), store)
