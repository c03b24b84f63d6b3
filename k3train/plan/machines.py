"""What one rank runs on. The GPUs' figures are from their data sheets."""

import os
import pathlib
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from k3train.config.recipe import Recipe
from k3train.errors import require_choice
from k3train.ops.dispatch import Path

GIB = 2**30
DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}
NODE = 8  # GPUs that NVLink joins
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in versions 2 and 1 of control groups


@dataclass(frozen=True)
class Machine:
    name: str
    memory: float  # bytes that the driver reports, which is a little under what the card is sold with
    flops: float  # dense bf16, a second
    bandwidth: float  # bytes a second, of its own memory
    link: float  # bytes a second each way, within a node
    network: float = 50e9  # the same between nodes: one 400 Gb/s adapter for each GPU
    host_link: float = 50e9
    host_memory: float = 256 * GIB  # a GPU's share; 0 where the rank is the host
    dtype: torch.dtype = torch.bfloat16
    path: Path = "kernel"

    @property
    def kernels(self) -> bool:
        return self.path != "reference"

    def running(self, recipe: Recipe) -> "Machine":
        """In the recipe's precision, and on the ops that it gets here."""
        on_gpu = self.host_memory > 0
        dtype = compute_dtype(recipe.precision, on_gpu)
        if not (on_gpu and recipe.run.kernels and dtype == torch.bfloat16):
            return replace(self, dtype=dtype, path="reference")
        recipe.model.check_kernel_limits()
        return replace(self, dtype=dtype, path="fp8" if recipe.precision == "fp8" else "kernel")


# A card is the first here whose name is part of its own.
GPUS = [
    Machine("H100 PCIe", 79.1 * GIB, 756e12, 2.0e12, 64e9),
    Machine("H100 NVL", 93.0 * GIB, 835e12, 3.9e12, 64e9),
    Machine("H200 NVL", 139.7 * GIB, 835e12, 4.8e12, 64e9),
    H100 := Machine("H100", 79.1 * GIB, 989e12, 3.35e12, 450e9),
    Machine("H200", 139.7 * GIB, 989e12, 4.8e12, 450e9),
    Machine("A100", 79.1 * GIB, 312e12, 2.0e12, 300e9, network=25e9, host_link=25e9),
]


def gpu_named(name: str) -> Machine:
    gpus = {gpu.name.lower().replace(" ", "-"): gpu for gpu in GPUS}
    require_choice("gpu", name := name.lower().replace(" ", "-"), *sorted(gpus))
    return gpus[name]


def compute_dtype(precision: str, on_gpu: bool) -> torch.dtype:
    return DTYPES.get(precision, torch.bfloat16 if on_gpu else torch.float32)


def this_machine(device: torch.device) -> Machine:
    """Its whole memory, not what is free, and always an H100's speeds: a choice made for it must repeat."""
    host = host_memory() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if device.type == "cpu":
        return replace(H100, name="CPU process", memory=host, host_memory=0)
    card = torch.cuda.get_device_properties(device)
    return replace(H100, name=card.name, memory=card.total_memory, host_memory=host)


def host_memory(root: pathlib.Path = pathlib.Path("/")) -> int:
    """The machine's, unless a container or a Slurm job has less. Such a limit is on a control group or one above it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    groups = root / "proc/self/cgroup"
    for _, kind, group in (line.split(":", 2) for line in groups.read_text().splitlines()) if groups.exists() else ():
        own = pathlib.Path(group.lstrip("/"))
        for folder in (own, *own.parents) if kind in LIMIT_FILES else ():
            with suppress(OSError, ValueError):  # it has no limit, or is hidden from the container
                limits.append(int((root / "sys/fs/cgroup" / kind / folder / LIMIT_FILES[kind]).read_text()))
    return min(limits)
