"""What an installed copy holds, and the `k3train` command."""

import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from k3train.__main__ import COMMANDS
from tests.support import ROOT

LINKED = "data", "launch", "parallel", "recipes"


def python(*arguments, cwd=ROOT):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=300)


def test_a_wheel_holds_every_file_under_one_name(tmp_path):
    for name in ("k3train", *LINKED):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = [path for name in ("k3train", *LINKED) for path in (tmp_path / name).rglob("*") if path.is_file()]
    expected = {"k3train/" + path.relative_to(tmp_path).as_posix().removeprefix("k3train/") for path in files}
    build = python("-c", "from setuptools.build_meta import build_wheel; build_wheel('dist')", cwd=tmp_path)
    assert build.returncode == 0, build.stderr
    with ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_needs_no_library(name):
    """Under -S no installed library can be imported, and so none can make the answer slow."""
    for command, example in {
        ("-m", "k3train", name): f" k3train {name} ",
        ("-m", f"k3train.launch.{name}"): f" launch/{name}.py ",
    }.items():
        result = python("-S", *command, "--help")
        assert result.returncode == 0 and example in result.stdout, result.stderr


def test_the_overview_lists_the_commands_and_a_wrong_one_is_named():
    listed = [line.split(" ")[0] for line in python("-S", "-m", "k3train").stdout.splitlines()]
    assert {script.stem for script in ROOT.glob("launch/[!_]*.py")} <= set(listed)
    result = python("-S", "-m", "k3train", "train")
    assert result.returncode == 1 and result.stderr.startswith("error: 'train' is not a command")
