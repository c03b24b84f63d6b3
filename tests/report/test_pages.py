import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from k3train.errors import UserError
from k3train.fitting.config import FitConfig
from k3train.launch import fit, report
from k3train.model.attnres import DepthMix
from k3train.ops.norm.reference import rms_norm
from k3train.report.depth import mean_weights
from k3train.report.history import MOST_POINTS, thinned
from k3train.report.sweep import publish
from k3train.train.loop import pretrain
from tests.scaling.planted import LAW, isoflop_grid, rows_of, save
from tests.support import ROOT, draw_documents, packed, tiny, tiny_trainer
from tests.train.test_vision_runs import captions, no_workers, recipe_for  # noqa: F401

MARKUP = "<i>$k_3$</i>"


def page_of(folder, *settings):
    report.main([f"run.dir={folder}", *settings])
    page = (folder / "report.html").read_text()
    assert not re.search(r"<script|<link|href=|src=\"(?!data:)", page)
    return page


def test_a_table_gives_its_record_plots_and_page(tmp_path):
    grid = isoflop_grid(4, 3)
    rows = rows_of(LAW, grid, variant="k2") + rows_of(LAW, grid, gain=2.0, variant=MARKUP)
    save(tmp_path / "runs.csv", [*rows, rows[0] | {"loss": "nan", MARKUP: MARKUP}])
    written = {"variant": "k2", "params": 5e6, "tokens": 2e8, "flops": 6e15, "predicted": 1.1, "low": 1.0, "high": 1.2}
    (tmp_path / "forecast.json").write_text(json.dumps({"forecasts": [written | {"loss": 1.0}]}))
    fit.main([f"runs={tmp_path}", f"output={tmp_path}", "forecast=[[10_000_000,1e9]]", "draws=200"])
    record = json.loads((tmp_path / "fit.json").read_text(), parse_constant=pytest.fail)
    assert [record[name] for name in LAW._fields] == pytest.approx(LAW, rel=1e-4)
    assert all(low <= record[name] <= high for name, (low, high) in record["intervals"].items())
    assert record["left_out"][0]["line"] == 26
    assert record["multipliers"][0]["multiplier"]["value"] == pytest.approx(2, rel=1e-3)
    assert record["variants"]["k2"]["forecasts"][0]["loss"]["value"] == pytest.approx(LAW.loss(1e7, 1e9), rel=1e-4)
    assert {file.name for file in tmp_path.glob("*.png")} == {"law.png", "isoflop.png"}
    first = (tmp_path / "report.html").read_text()
    assert "+10.00%" in first
    assert "<i>" not in first
    assert page_of(tmp_path) == first


def test_a_search_has_a_page_but_no_law(tmp_path):
    losses = {0.001: 2.2, 0.002: 2.1, 0.004: "nan"}
    runs = save(
        tmp_path / "runs.csv", [{"params": 1e6, "tokens": 1e7, "lr": lr, "loss": x} for lr, x in losses.items()]
    )
    with pytest.raises(UserError, match="cannot determine the law"):
        fit.main([f"runs={runs}", f"output={tmp_path / 'fit'}"])
    assert not (tmp_path / "fit").exists()
    assert publish(FitConfig(str(runs), str(tmp_path))).variants[0].searches[0].best == 0.002
    page = (tmp_path / "report.html").read_text()
    assert 'alt="search"' in page
    assert "No law" in page
    assert "edge of the grid" not in page


def test_ablations_have_a_page_in_any_locale(tmp_path):
    (folder := tmp_path / "größe").mkdir()
    rows = "".join(f"{name},1e6,1e7,{loss}\n" for name, loss in (("k3", 2), ("k3", 2.1), ("größer", 2.3)))
    (folder / "runs.csv").write_text(f"variant,params,tokens,loss\n{rows}", "utf-8")
    script = (
        f"from k3train import cli; from {publish.__module__} import *; cli.run(lambda a: publish(FitConfig(*a)), '')"
    )
    plain = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    said = subprocess.check_output([sys.executable, "-c", script, folder, folder], env=plain, cwd=ROOT)
    assert b"+0.2500" in said and said.count(b"No law") == 1
    assert 'alt="gaps"' in (page := (folder / "report.html").read_text("utf-8")) and "größer" in page


def test_a_runs_page_needs_only_its_metrics(tmp_path, corpus):
    pretrain(tiny(f"run.dir={tmp_path}", f"data.path={corpus}", "run.stop_step=2"))
    assert 'alt="Attention weights over depth"' in page_of(tmp_path)
    metrics = tmp_path / "metrics.jsonl"
    row = json.loads(metrics.read_text().splitlines()[-1])
    row |= {"step": 3, "tokens": 2 * row["tokens"], "loss": None, "grad_norm": None, "mtp_loss": 5, "novel": 1}
    metrics.write_text(metrics.read_text() + json.dumps(row) + '\n{"step": 4, "lo')
    shutil.rmtree(tmp_path / "checkpoints")
    page = page_of(tmp_path)
    for text in ("3 steps", "not finite: 1, from step 3", "Multi-token prediction loss, novel", "has no checkpoint"):
        assert text in page


def test_plain_residuals_have_no_weights_to_show(tmp_path, corpus):
    pretrain(tiny(f"run.dir={tmp_path}", f"data.path={corpus}", "run.stop_step=1", "model.attnres=false"))
    assert "plain residuals" in page_of(tmp_path)


def test_held_out_images_go_through_the_tower(tmp_path, captions):  # noqa: F811
    pretrain(recipe_for(captions, tmp_path, "run.stop_step=1"))
    page = page_of(tmp_path)
    assert 'alt="Attention weights over depth"' in page
    assert "Vision gradient norm" in page


def test_thinning_keeps_spikes_and_stages_apart():
    steps = np.arange(1.0, 100_001)
    history = {"tokens": 4096 * steps, "stage": 1.0 + (steps > 70_123), "loss": np.where(steps > 70_123, 1.0, 2.0)}
    history["loss"][[777, 888]] = 9, np.nan
    curve = thinned(history, "loss")
    assert len(curve.mean) <= MOST_POINTS + 2
    assert set(zip(curve.low, curve.high, strict=True)) == {(1, 1), (2, 2), (2, 9)}


def test_depth_weights_are_those_that_the_model_mixes_with():
    model = tiny_trainer().parts[0].eval()
    mixes, seen = [module for module in model.modules() if isinstance(module, DepthMix)], []
    torch.manual_seed(0)
    for mix in mixes:
        mix.query.data.normal_(std=0.3)
        mix.key_gain.data.normal_(mean=1, std=0.3)
        mix.register_forward_hook(lambda _, __, result: seen.append(result))
    (micro,) = packed([[*draw_documents(1)]], 4)  # one token, so that the mean is its own, and padding
    tokens, _, packing = micro.arguments(micro.columns)
    for mix, weights, (read, sources) in zip(mixes, mean_weights(model, tokens, packing), seen, strict=True):
        assert np.isnan(weights[len(sources) :]).all()
        mixed = sum(weight * source[:1] for weight, source in zip(weights, sources, strict=False))
        torch.testing.assert_close(rms_norm(mixed, mix.gain, mix.eps), read[:1])
