"""A command whose output is lost still saves its work."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from k3train.train.checkpoint import saved_steps
from tests.support import ROOT

CHATTY = """
import pathlib, sys
from k3train import cli

def main(arguments):
    for stream in (sys.stdout, sys.stderr):
        print("x" * 100_000, "y", sep="\\n", file=stream)
    pathlib.Path(arguments[0]).write_text("saved")

cli.run(main, "")
"""


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def python(*arguments, stdout, stderr=subprocess.PIPE):
    return subprocess.run([sys.executable, *arguments], stdout=stdout, stderr=stderr, cwd=ROOT, text=True, timeout=300)


def test_closed_pipes_are_no_error(tmp_path, closed_pipe):
    assert python("-c", CHATTY, tmp_path / "work", stdout=closed_pipe, stderr=closed_pipe).returncode == 0
    assert (tmp_path / "work").read_text() == "saved"


def test_output_to_a_full_disk_is_reported_once_the_work_is_saved(tmp_path):
    with Path("/dev/full").open("w") as full:
        result = python("-c", CHATTY, tmp_path / "work", stdout=full)
    assert result.returncode == 1 and "No space left" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and (tmp_path / "work").read_text() == "saved"


def test_a_run_and_its_scores_outlive_their_reader(corpus, tmp_path, closed_pipe):
    training = "pretrain", "recipe=k3_tiny", f"data.path={corpus}", "run.stop_step=2"
    for command in (training, ("evaluate", "tokens=256")):
        result = python("-m", "k3train", *command, f"run.dir={tmp_path}", "run.device=cpu", stdout=closed_pipe)
        assert result.returncode == 0, result.stderr
    assert saved_steps(tmp_path) == [2] and (tmp_path / "evaluations/step-2/scores.json").is_file()
