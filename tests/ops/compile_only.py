"""Compiles kernels for a GPU that is not there: inside `compiling`, call ops on meta tensors."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from k3train.ops import card
from k3train.ops.rehearsal import rehearsing

SHARED_MEMORY = {90: 227 * 1024, 86: 99 * 1024}


@contextmanager
def compiling(arch=90):
    """Turns each launch into a compilation, with a real launch's specialisation. Yields the kernels, by hash."""
    kernels = {}

    def check(compiled):
        kernel = compiled()
        assert kernel.metadata.shared <= SHARED_MEMORY[arch], f"{kernel.name} needs {kernel.metadata.shared} bytes"
        kernels[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    with rehearsing(card.ASSUMED._replace(hopper=arch == 90), check):
        yield kernels


def resources(kernel):
    """One line: registers, spilled bytes, shared memory and matrix instructions."""
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    ptx = kernel.asm["ptx"]
    return (
        f"{kernel.name}: {kernel.metadata.num_warps} warps, {registers} registers, {stack} bytes spilled, "
        f"{kernel.metadata.shared} shared, {ptx.count('wgmma.mma_async')} wgmma, {ptx.count('mma.sync')} mma"
    )
