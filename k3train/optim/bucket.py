"""Parameters that share a role, laid end to end, so that a step is a few large operations and collectives."""

from itertools import pairwise

import torch
from torch import Tensor

from k3train.model.weights import Role
from k3train.ops.precision import wide_dtype
from k3train.optim.muon import orthogonalise_
from k3train.parallel.group import Group


class Bucket:
    def __init__(
        self, role: Role, shapes: dict[str, torch.Size], replicas: Group, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.role, self.shapes, self.replicas = role, shapes, replicas
        self.master = torch.zeros(sum(s.numel() for s in shapes.values()), dtype=wide_dtype(dtype), device=device)
        self.weight = self.master if role.wide else self.master.to(dtype)  # what the model computes with
        self.grad = torch.zeros_like(self.master)
        moments = ["momentum"] if role.block else ["mean", "variance"]
        self.moments = {name: torch.zeros_like(self.master) for name in moments}

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of one of the flat tensors."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def orthogonalised(self, direction: Tensor) -> Tensor:
        """Each replica takes a share of the blocks, and all get the result."""
        assert self.role.block
        blocks, group = direction.view(-1, *self.role.block), self.replicas
        shares = [b - a for a, b in pairwise(len(blocks) * rank // group.size for rank in range(group.size + 1))]
        mine = blocks.split(shares)[group.rank]
        orthogonalise_(mine)
        copies = mine.expand(group.size, *mine.shape).flatten(0, 1)
        return group.exchange(copies, [len(mine)] * group.size, shares).flatten()
