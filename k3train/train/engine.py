"""Owns the model's storage: fp32 masters, compute weights, and gradient sums that are reduced once a step."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from k3train.model.stack import K3
from k3train.model.weights import Role, initialise, install
from k3train.ops.grads import attach_sum
from k3train.ops.precision import wide_dtype
from k3train.optim.bucket import Bucket
from k3train.parallel.mesh import Mesh


class Engine:
    def __init__(self, model: K3, mesh: Mesh, dtype: torch.dtype, seed: int) -> None:
        shapes: dict[Role, dict[str, torch.Size]] = defaultdict(dict)
        for name, declared in model.declared.items():
            shapes[declared.role][name] = declared.shape
        self.buckets = [Bucket(role, members, mesh.world, dtype, mesh.device) for role, members in shapes.items()]
        self.masters = self._views(lambda bucket: bucket.master)
        self.weights = self._views(lambda bucket: bucket.weight)
        self.grads = self._views(lambda bucket: bucket.grad)
        for name, master in self.masters.items():
            initialise(master, 0, name, model.declared[name].init, model.config.init_std, seed)
        self.refresh_weights()
        install(model, self.weights, mesh.device, wide_dtype(dtype))
        for name, parameter in model.named_parameters():
            attach_sum(parameter, self.grads[name])

    def _views(self, flat: Callable[[Bucket], Tensor]) -> dict[str, Tensor]:
        return {name: view for bucket in self.buckets for name, view in bucket.views(flat(bucket)).items()}

    def refresh_weights(self) -> None:
        for bucket in self.buckets:
            bucket.weight.copy_(bucket.master)

    def scale_rows(self, name: str, factors: Tensor) -> None:
        self.weights[name].copy_(self.masters[name].mul_(factors))

    def zero_grads(self) -> None:
        torch._foreach_zero_([bucket.grad for bucket in self.buckets])

    def reduce_grads(self) -> Tensor:
        """Sum the gradients over ranks. Returns their norm."""
        grads = [bucket.replicas.sum_(bucket.grad) for bucket in self.buckets]
        return torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(grad) for grad in grads]))

    def state(self) -> dict[str, Tensor]:
        """Masters and moments by name, as views: loading into them restores the engine, after `refresh_weights`."""
        return {
            f"{kind}.{name}": view
            for bucket in self.buckets
            for kind, flat in {"model": bucket.master, **bucket.moments}.items()
            for name, view in bucket.views(flat).items()
        }
