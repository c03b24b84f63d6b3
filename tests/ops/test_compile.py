import os
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.parametrize("arch", [90, 86], ids=["Hopper", "a card with 99 KB of shared memory"])
def test_every_kernel_of_a_step_compiles_and_fits(arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.ops.compile_model", str(arch), "k3_1b", "model.layers=2"]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "_cross_entropy" in result.stdout and "_descend" in result.stdout
