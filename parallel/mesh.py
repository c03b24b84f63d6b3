"""Joins the processes that torchrun started, and arranges them into groups. One process is a mesh of ones."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from k3train.errors import require
from k3train.parallel.config import ParallelConfig
from k3train.parallel.group import Group

_worlds = count()  # that this process has joined; a store may still hold the addresses of the earlier ones


class Spread(NamedTuple):
    """How a parameter lies over the ranks of its pipeline stage. Both cuts are along its first axis."""

    split: Group  # ranks that compute with different parts of it
    shards: Group  # ranks that store different parts of that part, and gather it to compute
    replicas: Group  # ranks that store the same


@dataclass(frozen=True)
class Mesh:
    """Consecutive ranks share a row, a set of experts and a copy of the weights, so that traffic stays in a node."""

    device: torch.device
    world: Group
    background: Group  # the world again, on the host, for the thread that saves checkpoints
    pipeline: Group
    stage: Group  # the ranks that hold the same layers: data times context parallelism
    contexts: dict[int, Group]  # by size
    vectors: Spread
    matrices: Spread
    experts: Spread

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    @classmethod
    def alone(cls, device: torch.device) -> "Mesh":
        return arrange(Group(), ParallelConfig(), device)


def arrange(world: Group, config: ParallelConfig, device: torch.device) -> Mesh:
    patience = timedelta(seconds=config.timeout)

    def group(size: int, stride: int = 1) -> Group:
        if size in (1, world.size):
            return Group() if size == 1 else world
        members = torch.arange(world.size).view(-1, size, stride).mT.flatten(0, 1).tolist()
        handle: Any = dist.new_subgroups_by_enumeration(members, timeout=patience)[0]
        return Group(handle, dist.get_rank(handle), size)

    width, shards = world.size // config.pp, config.shards(world.size)

    def spread(split: int) -> Spread:
        copy = math.lcm(split, shards)  # ranks that hold one copy between them
        return Spread(group(split), group(copy // split, split), group(width // copy, copy))

    stage, matrices = group(width), spread(1)
    background: Any = dist.new_group(backend="gloo", timeout=patience) if world.size > 1 else world.handle
    return Mesh(
        device,
        world,
        background=replace(world, handle=background),
        pipeline=group(config.pp, width),
        stage=stage,
        contexts={size: group(size) for size in sorted(set(config.cp))},
        vectors=Spread(Group(), Group(), stage),
        matrices=matrices,
        experts=spread(config.ep) if config.ep > 1 else matrices,
    )


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def pick_device(kind: str) -> torch.device:
    """This process's device. `kind` is auto, cpu or cuda."""
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    require(wanted <= found, f"{wanted} processes found {found} GPUs: start one for each GPU, or set run.device=cpu.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def world_group(device: torch.device, timeout: float = ParallelConfig.timeout) -> Iterator[Group]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size() == 1:
        yield Group()
        return
    patience = timedelta(seconds=timeout)
    store, rank, size = next(dist.rendezvous("env://", timeout=patience))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # it still holds the addresses of earlier attempts
        store = dist.PrefixStore(f"attempt {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    store = dist.PrefixStore(f"world {next(_worlds)}", store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=patience, store=store, rank=rank, world_size=size)
    yield Group(dist.group.WORLD, rank, size)
    dist.destroy_process_group()
