"""Parameters that share a role, laid end to end, so that a step is a few large operations and collectives."""

import torch
from torch import Tensor

from k3train.model.weights import Role
from k3train.ops.precision import wide_dtype
from k3train.parallel.blocks import BlockOwners
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh, Spread
from k3train.parallel.sharding import stored_rows


class Bucket:
    """Holds the rows of each parameter that this rank stores."""

    def __init__(self, role: Role, shapes: dict[str, torch.Size], mesh: Mesh, dtype: torch.dtype) -> None:
        self.role, self.shapes = role, shapes
        spread = mesh.vectors if role.wide else mesh.experts if role.routed else mesh.matrices
        self.spread = spread = Spread(Group(), Group(), mesh.world) if role.everywhere else spread
        self.rows = {name: stored_rows(shape[0], spread) for name, shape in shapes.items()}
        self.sizes = [len(self.rows[name]) * shape[1:].numel() for name, shape in shapes.items()]
        self.master = torch.zeros(sum(self.sizes), dtype=wide_dtype(dtype), device=mesh.device)
        # What the model computes with. FSDP2 makes its own from the masters.
        self.weight = self.master if role.wide or spread.shards.size > 1 else self.master.to(dtype)
        self._add_grad_and_moments()
        if role.block:
            self.owners = BlockOwners(self._holders(), role.block, spread, mesh.device)

    def _add_grad_and_moments(self) -> None:
        self.grad = torch.zeros_like(self.master)
        moments = ["momentum"] if self.role.block else ["mean", "variance"]
        self.moments = {name: torch.zeros_like(self.master) for name in moments}

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Each parameter's part of one of the flat tensors."""
        parts = zip(self.shapes.items(), flat.split(self.sizes), strict=True)
        return {name: part.view(-1, *shape[1:]) for (name, shape), part in parts}

    def _holders(self) -> Tensor:
        """The shard that stores each matrix row."""
        shards = range(self.spread.shards.size)
        counts = [
            len(stored_rows(shape[0], self.spread, shard)) * shape[1:-1].numel()
            for shape in self.shapes.values()
            for shard in shards
        ]
        return torch.tensor(shards).repeat(len(self.shapes)).repeat_interleave(torch.tensor(counts))
