"""Joins the processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from k3train.errors import require
from k3train.parallel.group import Group


@dataclass(frozen=True)
class Mesh:
    device: torch.device
    world: Group

    @property
    def leads(self) -> bool:
        return self.world.rank == 0


def pick_device(kind: str) -> torch.device:
    """This process's device. `kind` is auto, cpu or cuda."""
    if kind == "cpu" or (kind == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    wanted, found = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    require(wanted <= found, f"{wanted} processes found {found} GPUs: start one for each GPU, or set run.device=cpu.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


@contextmanager
def joined(device: torch.device) -> Iterator[Mesh]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Mesh(device, Group())
        return
    dist.init_process_group("cuda:nccl,cpu:gloo" if device.type == "cuda" else "gloo")
    yield Mesh(device, Group(dist.group.WORLD, dist.get_rank(), dist.get_world_size()))
    dist.destroy_process_group()
