"""The job of docs/walkthrough.md in a short form. Each command reads what the ones before it wrote."""

import csv
import json
import math
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

import k3train
from tests.support import logged

VOCAB, STEPS = 400, 30
RECIPE = f"""
defaults: [recipe/k3_tiny, _self_]
precision: fp64
model: {{vocab: {VOCAB}, layers: 2}}
data: {{path: store}}
run: {{device: cpu}}
checkpoint: {{every: 5}}
curriculum:
  stages:
    - {{length: 32, batch: 256, tokens: 6400}}
    - {{length: 128, batch: 256, tokens: 1280}}
"""
GRID = f"""
settings: [data.path=store, run.device=cpu, eval.tokens=1024, model.vocab={VOCAB}, model.layers=2,
           curriculum.stages.0.length=32, curriculum.stages.0.batch=256]
widths: [32, 64, 96]
tokens: [2560, 5120, 10240]
branch: true
workers: 1
"""
RUN = Path("runs/mine")
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"


@pytest.fixture(scope="module")
def folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / "mine.yaml").write_text(RECIPE)
    (folder / "grid.yaml").write_text(GRID)
    import_module("k3train.launch.prepare").main(
        [f"input={corpus}", f"output={folder}/store", f"tokenizer=bpe:{VOCAB}"]
    )
    return folder


@pytest.fixture
def command(folder, monkeypatch, capsys):
    """Runs a command in the job's folder and returns what it printed. It stays in this process, which has torch."""
    monkeypatch.chdir(folder)

    def run(name, *arguments):
        capsys.readouterr()
        import_module(f"k3train.launch.{name}").main(list(arguments))
        return capsys.readouterr().out

    return run


def on_two_ranks(*arguments):
    launch = [*TORCHRUN, "--nproc-per-node=2", "-m", "k3train", *arguments]
    job = subprocess.run(launch, capture_output=True, text=True, timeout=600)
    assert job.returncode == 0, job.stderr
    return job.stdout


def read(path):
    return json.loads(Path(path).read_text())


def test_from_documents_to_an_exported_model(command):
    plan = command("plan", "recipe=mine.yaml", "gpus=2", "layouts=0")
    assert "Equal to one process" in on_two_ranks("verify", "recipe=mine.yaml", "parallel.ep=2")

    with subprocess.Popen([sys.executable, "-m", "k3train", "pretrain", "recipe=mine.yaml", "run.stop_step=24"]) as job:
        while job.poll() is None and not (RUN / "checkpoints/step-5").exists():
            time.sleep(0.01)
        job.kill()
    assert "resuming after step" in on_two_ranks("pretrain", "recipe=mine.yaml", "parallel.ep=2")
    command("pretrain", "recipe=mine.yaml", "run.dir=unbroken")
    figures = "step", "loss", "grad_norm", "val_loss"
    for resumed, unbroken in zip(logged(RUN, *figures), logged(Path("unbroken"), *figures), strict=True):
        assert resumed == pytest.approx(unbroken, rel=1e-9)
    last = logged(RUN)[-1]
    assert last["step"] == STEPS and last["val_loss"] < math.log(VOCAB) - 0.5

    command("report", f"run.dir={RUN}")
    assert f"{last['val_loss']:.4f}" in (RUN / "report.html").read_text(encoding="utf-8")
    command("evaluate", f"run.dir={RUN}", "output=scores")
    assert read("scores/scores.json")["held_out"]["loss"] == pytest.approx(last["val_loss"], rel=1e-5)

    command("export", f"run.dir={RUN}", "output=exported")
    command("evaluate", "run.dir=exported", "data.path=store", "tokens=1024", "tasks=[]", "output=again")
    assert read("again/scores.json")["held_out"]["loss"] == pytest.approx(last["val_loss"], rel=1e-3)  # bf16 weights
    model = k3train.from_pretrained("exported", dtype=torch.float64, device="cpu")
    assert f"{sum(weight.numel() for weight in model.state_dict().values()):,} parameters" in plan

    tokenizer = Tokenizer.from_file("exported/tokenizer.json")
    tokens = [read("exported/config.json")["bos_token_id"], *tokenizer.encode("the tin").ids]
    for _ in range(8):
        tokens.append(model(torch.tensor([tokens]))[0, -1].argmax().item())
    text = command("generate", "run.dir=exported", "prompt=the tin", "tokens=8", "temperature=0", "precision=fp64")
    assert text.rstrip("\n") == tokenizer.decode(tokens)


def test_from_a_sweep_to_a_law(command):
    command("sweep", "sweep=grid.yaml")
    command("fit", "runs=runs/sweep-grid", "output=fit", "draws=200")
    law = read("fit/fit.json")
    runs = list(csv.DictReader(Path("runs/sweep-grid/runs.csv").read_text().splitlines()))
    assert [run["status"] for run in runs] == ["finished"] * 9
    for run in runs:
        params, tokens, loss = (float(run[column]) for column in ("params", "tokens", "loss"))
        assert loss == logged(Path("runs/sweep-grid/points", run["name"]))[-1]["val_loss"]
        fitted = law["E"] + law["A"] / params ** law["alpha"] + law["B"] / tokens ** law["beta"]
        assert fitted == pytest.approx(loss, rel=0.02)

    (page := Path("runs/sweep-grid/report.html")).unlink()
    command("report", "run.dir=runs/sweep-grid")
    assert all(run["name"] in page.read_text(encoding="utf-8") for run in runs)
