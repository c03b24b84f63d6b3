"""Which rows of a parameter a rank stores, and how FSDP2 and checkpoints are told."""

import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from k3train.parallel.group import Group
from k3train.parallel.mesh import Spread

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def stored_rows(rows: int, spread: Spread, shard: int | None = None) -> range:
    """Of a parameter's first axis, cut as FSDP2 cuts it: the last shards may be short or empty."""
    shard = spread.shards.rank if shard is None else shard
    part = rows // spread.split.size
    size = -(-part // spread.shards.size)
    return range(rows)[spread.split.rank * part :][:part][shard * size : (shard + 1) * size]


def even_shares(count: int, ways: int) -> list[int]:
    return [stop - start for start, stop in pairwise(count * way // ways for way in range(ways + 1))]


def distributed(local: Tensor, rows: int, cuts: Sequence[Group]) -> "Tensor | DTensor":
    """This rank's part, uncopied, as a view of the whole tensor that these groups cut in turn."""
    cuts = [group for group in cuts if group.size > 1]
    if not cuts:
        return local
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.empty(rows, *local.shape[1:], device="meta")
    mesh = _device_mesh(cuts, local.device)
    return DTensor.from_local(local, mesh, [Shard(0)] * len(cuts), shape=whole.shape, stride=whole.stride())


def shard_module(
    module: nn.Module, shards: Group, kept_whole: Iterable[nn.Parameter], dtype: torch.dtype, device: torch.device,
    regather: bool,
) -> None:  # fmt: skip
    """FSDP2 over the module's parameters. Gradients are summed, never averaged: the trainer divides by the tokens."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # no layer's output is written to
    policy = MixedPrecisionPolicy(dtype, torch.promote_types(dtype, torch.float32), cast_forward_inputs=False)
    mesh = _device_mesh([shards], device)
    unit = fully_shard(
        module, mesh=mesh, mp_policy=policy, reshard_after_forward=regather, ignored_params=set(kept_whole)
    )
    unit.set_gradient_divide_factor(1.0)
    unit.set_force_sum_reduction_for_comms(True)


def _device_mesh(groups: Sequence[Group], device: torch.device) -> DeviceMesh:
    ranks = torch.tensor(here := torch.distributed.get_rank())
    for group in groups:  # each steps through the world at a stride of its own
        ranks = ranks[..., None] + torch.tensor(group.ranks) - here
    handles = [group.handle for group in groups if group.handle]
    kind = "cpu" if device.type == "meta" else device.type  # a mesh of meta devices does not exist
    return DeviceMesh.from_group(handles, kind, ranks, mesh_dim_names=("a", "b")[: len(groups)])
