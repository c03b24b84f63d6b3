"""A sweep's points, and what is done with their results. A planted law stands in for training."""

import json
import re

import numpy as np
import pytest

from k3train.data import Curriculum, Loader
from k3train.errors import UserError
from k3train.model.counts import count
from k3train.optim.schedule import learning_rate
from k3train.scaling import records
from k3train.scaling import sweep as driver
from k3train.scaling.config import load_sweep
from k3train.scaling.grid import Grid
from k3train.scaling.ladder import diverged
from k3train.scaling.local import Local
from tests.scaling.sweeps import arguments, grid_of, table
from tests.support import ROOT

LAW = {"E": 1.0, "A": 60.0, "B": 30.0, "alpha": 0.35, "beta": 0.3}


def test_budgets_are_met_by_the_flops_of_the_batches_that_are_read(corpus, tmp_path):
    rows = ["curriculum.stages.0.length=1024", "curriculum.stages.0.batch=8192"]  # of several documents, and padding
    grid = grid_of(corpus, tmp_path, "variants=[k3,k2]", "budgets=[7e11]", *rows)
    for (point,) in grid.ladders():
        loader, flops = Loader(grid.store, Curriculum(point.recipe.curriculum.stages), seed=0), 0
        for step in range(1, point.steps + 1):
            batch = loader.batch(step, range(8))
            pairs = np.sum(np.arange(1, 1025) - batch.first, where=batch.real)
            flops += count(point.recipe.model).flops(batch.real.sum(), pairs)
        assert flops == pytest.approx(point.budget, rel=0.01) and point.flops == pytest.approx(flops, rel=0.01)


@pytest.mark.parametrize("cooldown", [0.1, 0.2, 0.37, 0.9])
def test_a_ladder_shares_its_rates_up_to_each_fork_and_each_point_ends_its_schedule(corpus, tmp_path, cooldown):
    lengths = f"tokens={[64 * steps for steps in range(5, 60)]}"
    (ladder,) = grid_of(corpus, tmp_path, "branch=true", lengths, f"optim.cooldown={cooldown}").ladders()

    def rates(point):
        return [learning_rate(point.recipe.optim, step / 59) for step in range(1, point.steps + 1)]

    for point in ladder:
        assert rates(point)[: point.fork] == rates(ladder[-1])[: point.fork]
        assert rates(point)[-1] == pytest.approx(point.recipe.optim.lr * point.recipe.optim.final_lr)
        assert point.fork >= point.steps * (1 - cooldown) - 2


def test_searches_and_seeds_multiply_and_share_a_group(corpus, tmp_path):
    grid = grid_of(corpus, tmp_path / "mine", "tokens=[1280]", "lrs=[1,2]", "batches=[1,0.5]", "seeds=[0,1,1]")
    points = [point for (point,) in grid.ladders()]
    found = {(p.recipe.optim.lr, p.recipe.curriculum.stages[0].batch, p.recipe.run.seed) for p in points}
    assert found == {(lr, batch, seed) for lr in (0.012, 0.024) for batch in (64, 32) for seed in (0, 1)}
    assert len({p.folder for p in points}) == len(points) == 8
    assert {(p.tokens, p.recipe.wandb.group) for p in points} == {(1280, "mine")}


def test_a_setting_for_all_points_does_not_undo_a_variant(corpus, tmp_path):
    grid = Grid(load_sweep(arguments(corpus, tmp_path, "variants=[k3,k2,'model.latent=32']", "model.latent=48")))
    models = [grid.recipe(line).model for line in grid.lines]
    assert [(model.latent, model.layers) for model in models] == [(48, 2), (None, 2), (32, 2)]


@pytest.mark.parametrize("file", sorted((ROOT / "recipes/sweep").glob("*.yaml")), ids=lambda file: file.stem)
def test_shipped_sweeps_have_points(file):
    config = load_sweep([f"sweep={file.stem}"])
    config.widths = config.widths[:1]
    assert {ladder[0].line.variant for ladder in Grid(config).ladders()} == set(config.changes)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("budget=[1e9]", r"Did you mean budgets\?"),
        ("optim.lrr=1", r"Did you mean optim.lr\?"),
        ("tokens=[-1]", "above 0"),
        ("baseline=k2", "use one of k3"),
        ("budgets=[7e7]", "too few to meet that within 1%"),
        ("tokens=[1e6]", "repeated text"),
        ("tokens=[640] token_range=[1e3,inf]", "No point lies within"),
        ("tokens=[640] warmup_steps=10", "outlasts"),
        ("tokens=[640,1280,2560] forecast.times=2", "No forecast could be made"),
        ("branch=true optim.schedule=cosine", "cannot branch"),
        ("parallel.pp=2", "does not divide the 1 ranks"),
        ("run.dir=mine", "use output="),
        ("run.stop_step=3", "finish its schedule"),
        ("variants=[k3,'eval.tokens=9']", "could not be compared"),
        ("tokens=[640] model.vocab=9", "raise model.vocab"),
        ("tokens=[640] data.held_out_tokens=0", "no held-out text"),
    ],
)
def test_what_would_spoil_a_sweep_is_refused_before_it_makes_a_folder(corpus, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        driver.sweep(load_sweep(arguments(corpus, tmp_path / "out", *settings.split())))
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_or_of_a_newer_format_is_left_alone(corpus, tmp_path):
    config = load_sweep(arguments(corpus, tmp_path, "tokens=[640]"))
    for name, text, message in [
        ("runs.csv", "mine", "something other than a sweep"),
        ("sweep.json", '{"version": 2}', "newer k3train"),
        ("sweep.json", '{"vers', "damaged"),
    ]:
        (tmp_path / name).write_text(text)
        with pytest.raises(UserError, match=message):
            driver.sweep(config)
    assert (tmp_path / "runs.csv").read_text() == "mine"


@pytest.mark.parametrize(("gib", "workers", "threads"), [(256, 8, 1), (20, 2, 4), (4, 1, 8)])
def test_a_cpu_gets_no_more_workers_than_its_memory_holds(monkeypatch, gib, workers, threads):
    monkeypatch.setattr("torch.get_num_threads", lambda: 8)
    monkeypatch.setattr("k3train.plan.machines.host_memory", lambda: gib * 2**30)
    local = Local(Grid(load_sweep(["widths=[32,256]", "run.device=cpu", "output=unused"])))  # about 7 GiB for the wider
    assert (len(local.seats), local.threads) == (workers, threads)


def test_a_table_with_edits_or_other_results_is_set_aside(corpus, tmp_path):
    points = [point for (point,) in grid_of(corpus, tmp_path, "tokens=[640,1280]").ladders()]
    for point in points:
        records.write_table(tmp_path, points, {point.name: "out of memory"})
        point.folder.mkdir(parents=True)
        records.write(point.folder / records.RESULT, {"status": "finished", "loss": 2.5})
    records.write_table(tmp_path, points, {})
    whole = (tmp_path / "runs.csv").read_text()
    records.write_table(tmp_path, points[:1], {})
    (tmp_path / "runs.csv").write_text(edited := (tmp_path / "runs.csv").read_text().replace("finished", "suspect"))
    records.write_table(tmp_path, points, {})
    assert [file.read_text() for file in sorted(tmp_path.glob("runs*.csv"))] == [whole, edited, whole]


def test_divergence_is_told_from_a_spike_that_healed():
    def run(losses, held_out):
        return [{"stage": 1, "loss": loss, "val_loss": held_out} for loss in losses]

    falling = np.linspace(5, 2, 100).tolist()
    assert not diverged(run([*falling, *[4] * 20, None, *[2] * 50], 2.1))
    assert diverged(run([*falling, *[4] * 20], 4)) and diverged(run(falling, None)) and diverged(run([5, 6], 7))
    assert not diverged(run([1.9, 2.1], 2), from_scratch=False)  # trained weights, and an easy first batch


def test_a_planted_law_is_recovered_and_its_forecast_precedes_the_run(corpus, tmp_path, monkeypatch, capsys):
    random, seen = np.random.default_rng(0), []

    class Planted(Local):
        def run(self, ladders):
            for point in (point for ladder in ladders for point in ladder):
                seen.append((point.name, records.read(tmp_path / "forecast.json"), capsys.readouterr().out))
                params = count(point.recipe.model).active
                loss = LAW["E"] + LAW["A"] / params ** LAW["alpha"] + LAW["B"] / point.tokens ** LAW["beta"]
                outcome = {"status": "finished", "loss": loss * (1 + 2e-4 * random.normal())}
                lost = point.line.width == 64 and point.budget == 2e11
                point.folder.mkdir(parents=True)
                records.write(point.folder / records.RESULT, {"status": "diverged"} if lost else outcome)
            yield []

    monkeypatch.setattr(driver, "Local", Planted)
    grid = ["widths=[32,64,96,128]", "budgets=[5e10,1e11,2e11,4e11,8e11]", "forecast.times=5", "passes=100"]
    driver.sweep(config := load_sweep(arguments(corpus, tmp_path, *grid)))
    said, (checked,) = " ".join(capsys.readouterr().out.split()), records.read(tmp_path / "forecast.json")["forecasts"]
    assert "To spend" in seen[0][2]
    (before,) = seen[-1][1]["forecasts"]
    assert seen[-1][0] == checked["name"] and "loss" not in before and before.items() < checked.items()
    assert "edge of the grid" in before["cautions"][0] and all(text in seen[-1][2] for text in before["cautions"])
    assert checked["flops"] >= 5 * max(float(row["flops"]) for row in table(tmp_path).values())
    assert checked["low"] < checked["loss"] < checked["high"] < 1.01 * checked["low"]
    fit = json.loads((tmp_path / "fit.json").read_text())
    for name, planted in LAW.items():
        low, high = fit["intervals"][name]
        assert low < planted < high and fit[name] == pytest.approx(planted, rel=0.1)
    (lost,) = (name for name, row in table(tmp_path).items() if row["status"] == "diverged")
    assert lost in said and re.search("edge", said) and lost in (tmp_path / "report.html").read_text()
    driver.sweep(config)
    assert len(seen) == 21 and records.read(tmp_path / "forecast.json")["forecasts"] == [checked]
    assert "To spend: 0.00e+00" in (again := capsys.readouterr().out) and again.count("Forecast for") == 1
