"""From a recipe to a run that is ready to step. Whatever can be refused is refused before the folder is made."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
from omegaconf import OmegaConf

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, Loader, TokenStore, prepare_store
from k3train.errors import require
from k3train.files import replace_file
from k3train.ops.dispatch import forced
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh, arrange, pick_device, world_group, world_size
from k3train.plan.machines import Machine, this_machine
from k3train.plan.settle import settled
from k3train.train.checkpoint import newest_step
from k3train.train.folder import claimed, first_budget, recorded_store, require_agreement
from k3train.train.init_from import check_initial, check_tokens
from k3train.train.run import Run
from k3train.train.warm_up import compiling_meanwhile


@contextmanager
def started(recipe: Recipe) -> Iterator[Run]:
    folder, chosen = Path(recipe.run.dir), replace(recipe)
    initial = Path(recipe.run.init_from).expanduser() if recipe.run.init_from and not newest_step(folder) else None
    if initial:
        check_initial(initial, recipe.model)
    with prepared(chosen) as (store, loader, mesh, dtype):
        if initial:
            check_tokens(initial, store)
        with claimed(folder, mesh):
            run = Run(chosen, store, loader, mesh, dtype)
            if mesh.leads:  # with `auto` as it was given, so that this file suits any machine as a recipe
                replace_file(folder / "config.yaml", OmegaConf.to_yaml(asdict(recipe)))
            with run.saver.thread:  # whatever ends the run, a save under way is finished before the folder is given up
                yield run


@contextmanager
def prepared(recipe: Recipe) -> Iterator[tuple[TokenStore, Loader, Mesh, torch.dtype]]:
    """Checks the recipe against this machine, finds its data, joins the other ranks and settles what is `auto`."""
    recipe.parallel.check(world_size(), recipe.model.layers, recipe.model.experts)
    device = pick_device(recipe.run.device)
    _require_means(recipe, device)
    with forced("fp8" if recipe.precision == "fp8" else None if recipe.run.kernels else "reference"):
        machine, done = this_machine(device).running(recipe), newest_step(Path(recipe.run.dir))
        settled(recipe, world_size(), machine, done)  # to refuse before the data is prepared
        with compiling_meanwhile(recipe.model, device) if machine.kernels else nullcontext():
            store = _store(recipe)
        loader = Loader(store, Curriculum(recipe.curriculum.stages), recipe.run.seed)
        if device.type == "cpu":
            _keep_freed_memory()
        with world_group(device, recipe.parallel.timeout) as world:
            require_agreement(recipe, store, world)
            recipe.run = settled(recipe, world.size, _smallest(machine, world), done)
            yield store, loader, arrange(world, recipe.parallel, device), machine.dtype


def _require_means(recipe: Recipe, device: torch.device) -> None:
    require(
        recipe.parallel.engine == "native" or find_spec("deepspeed"),
        "parallel.engine=deepspeed needs DeepSpeed, k3train's deepspeed extra: pip install 'deepspeed>=0.19.9,<0.20'.",
    )
    in_one_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) % recipe.parallel.ep == 0
    require(
        recipe.parallel.transport == "collective" or (device.type == "cuda" and in_one_node),
        "parallel.transport=symmetric needs the expert ranks on the GPUs of one node: use collective.",
    )
    require(
        recipe.precision != "fp8"
        or (recipe.run.kernels and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)),
        "precision=fp8 needs the kernels on a Hopper or later GPU: use bf16.",
    )


def _store(recipe: Recipe) -> TokenStore:
    text_only = not recipe.model.vision.layers
    store = TokenStore(prepare_store(recipe.data, first_budget(recipe), recorded_store(recipe), text_only))
    require(
        store.vocab_size <= recipe.model.vocab,
        f"The data has {store.vocab_size} kinds of token, more than model.vocab={recipe.model.vocab}: "
        f"add model.vocab={store.vocab_size + -store.vocab_size % 128}.",
    )
    require(
        not (store.media and text_only),
        "The data has images or video, and the model has no vision tower: set model.vision.layers=27, or use text.",
    )
    return store


def _smallest(machine: Machine, world: Group) -> Machine:
    """All ranks must make the same choices."""
    machines = world.collect(machine)
    return replace(min(machines, key=lambda m: m.memory), host_memory=min(m.host_memory for m in machines))


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the system when it is freed, and the next one pays a fault for every page."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, -1)
