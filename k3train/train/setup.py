"""From a recipe to a run that is ready to step. Whatever can be refused is refused before the folder is made."""

import ctypes
import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, Loader, TokenStore, prepare_store
from k3train.errors import require
from k3train.model.counts import count
from k3train.ops.dispatch import forced, path_for
from k3train.ops.precision import wide_dtype
from k3train.parallel.mesh import Mesh, arrange, pick_device, world_group, world_size
from k3train.train.checkpoint import saved_steps
from k3train.train.folder import claimed, first_budget, require_agreement
from k3train.train.init_from import check_initial
from k3train.train.run import Run

DTYPES = {"fp64": torch.float64, "fp32": torch.float32, "bf16": torch.bfloat16}


@contextmanager
def started(recipe: Recipe) -> Iterator[Run]:
    if recipe.run.init_from and not saved_steps(Path(recipe.run.dir)):
        check_initial(Path(recipe.run.init_from).expanduser(), recipe.model)
    with prepared(recipe) as (store, loader, mesh, dtype), claimed(Path(recipe.run.dir), mesh):
        run = Run(recipe, store, loader, mesh, dtype)
        with run.saver.thread:  # whatever ends the run, a save under way is finished before the folder is given up
            yield run


@contextmanager
def prepared(recipe: Recipe) -> Iterator[tuple[TokenStore, Loader, Mesh, torch.dtype]]:
    """Checks the recipe against this machine, finds its data and joins the other ranks."""
    recipe.parallel.check(world_size(), recipe.model.layers, recipe.model.experts)
    require(
        recipe.parallel.engine == "native" or find_spec("deepspeed"),
        "parallel.engine=deepspeed needs DeepSpeed: run pip install '.[deepspeed]' in k3train's folder.",
    )
    device = pick_device(recipe.run.device)
    in_one_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) % recipe.parallel.ep == 0
    require(
        recipe.parallel.transport == "collective" or (device.type == "cuda" and in_one_node),
        "parallel.transport=symmetric needs the expert ranks on the GPUs of one node: use collective.",
    )
    dtype = DTYPES.get(recipe.precision, torch.bfloat16 if device.type == "cuda" else torch.float32)
    fp8 = recipe.precision == "fp8"
    require(
        not fp8
        or (recipe.run.kernels and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)),
        "precision=fp8 needs the kernels on a Hopper or later GPU: use bf16.",
    )
    with forced("fp8" if fp8 else None if recipe.run.kernels else "reference"):
        if path_for(device, dtype) != "reference":
            recipe.model.check_kernel_limits()
        _require_room(recipe, device, dtype)
        curriculum = Curriculum(recipe.curriculum.stages)
        store = TokenStore(prepare_store(recipe.data, first_budget(recipe)))
        require(
            store.vocab_size <= recipe.model.vocab,
            f"The data has {store.vocab_size} kinds of token, more than model.vocab={recipe.model.vocab}: raise it.",
        )
        loader = Loader(store, curriculum, recipe.run.seed)
        if device.type == "cpu":
            _keep_freed_memory()
        with world_group(device, recipe.parallel.timeout) as world:
            require_agreement(recipe, store, world)
            yield store, loader, arrange(world, recipe.parallel, device), dtype


def _require_room(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
    parallel = recipe.parallel
    parameters = count(recipe.model).parameters / (parallel.pp * math.lcm(parallel.ep, parallel.shards(world_size())))
    needed = 3 * wide_dtype(dtype).itemsize * parameters  # masters, gradients and momentum
    fix = "use more ranks with parallel.shard=0"
    if parallel.engine == "deepspeed":  # whole weights, and a share of the masters, gradients and two moments
        needed = parameters * (dtype.itemsize + 16 / world_size() * (device.type == "cpu" or not parallel.offload))
        fix = f"{fix} on the native engine" if parallel.offload else "use more ranks, parallel.offload=true"
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    require(
        needed < memory,
        f"This model's weights and optimiser state alone need {needed / 2**30:,.0f} GiB in each process, and the "
        f"{device.type} device has {memory / 2**30:,.0f}: {fix}, or a smaller model.",
    )


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system when it is freed, and the next one pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
