"""Owns the storage of a rank's parameters: fp32 masters, compute weights, and gradient sums.

Replicas reduce the sums once a step. Where parameters are sharded, FSDP2 gathers them from the masters and reduces
their gradients into the sums, so the optimiser sees the same buckets in every layout.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from k3train.config.recipe import Recipe
from k3train.model.layer import Layer
from k3train.model.moe import LatentMoe
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.model.weights import Declared, Role, initialise, install
from k3train.ops.grads import attach_sum
from k3train.ops.precision import wide_dtype
from k3train.optim.bucket import Bucket
from k3train.parallel.mesh import Mesh
from k3train.parallel.sharding import distributed, shard_module


class Engine:
    def __init__(
        self, parts: Sequence[K3 | Vision], roots: Sequence[nn.Module], mesh: Mesh, dtype: torch.dtype, recipe: Recipe
    ) -> None:
        """`roots` are the modules that get called, one around each of this rank's parts of the model."""
        self.mesh, self.dtype, self.recipe = mesh, dtype, recipe
        declared = {name: parameter for part in parts for name, parameter in part.declared.items()}
        self.buckets = self._buckets(declared)
        self.bucket_of = {name: bucket for bucket in self.buckets for name in bucket.shapes}
        self.masters = self._views(lambda bucket: bucket.master)
        self.weights = self._views(lambda bucket: bucket.weight)
        self.grads = self._views(lambda bucket: bucket.grad)
        for name, master in self.masters.items():
            start = self.bucket_of[name].rows[name].start * master.shape[1:].numel()
            initialise(master, start, name, declared[name].init, recipe.model.init_std, recipe.run.seed)
        self.shards: dict[str, nn.Parameter] = {}
        for part, root in zip(parts, roots, strict=True):
            self._install(part, root)
        self.sums: list[tuple[nn.Parameter, Any]] = [
            (parameter, parameter.grad) for part in parts for parameter in part.parameters()
        ]
        self.refresh_weights()

    def _buckets(self, declared: dict[str, Declared]) -> list[Bucket]:
        shapes: dict[Role, dict[str, torch.Size]] = defaultdict(dict)
        for name, parameter in declared.items():
            role = parameter.role if self.recipe.optim.per_head else parameter.role_without_heads()
            shapes[role][name] = parameter.shape
        muon = self.recipe.optim.kind == "muon"
        return [
            Bucket(role if muon else replace(role, block=None), members, self.mesh, self.dtype)
            for role, members in shapes.items()
        ]

    def _views(self, flat: Callable[[Bucket], Tensor]) -> dict[str, Tensor]:
        return {name: view for bucket in self.buckets for name, view in bucket.views(flat(bucket)).items()}

    def _install(self, part: K3 | Vision, root: nn.Module) -> None:
        mesh, wide = self.mesh, wide_dtype(self.dtype)
        sharded = {name for name in part.declared if self.bucket_of[name].spread.shards.size > 1}
        weights = {name: self.weights[name] for name in part.declared}
        weights |= {
            name: torch.empty(self._as_shard(name, weights).shape, dtype=wide, device="meta") for name in sharded
        }
        install(part, weights, mesh.device, wide)
        whole = {name: part.get_parameter(name) for name in part.declared if name not in sharded}
        for name, parameter in whole.items():
            attach_sum(parameter, self.grads[name])
        if not sharded:
            return
        shard = partial(shard_module, kept_whole=whole.values(), dtype=self.dtype, device=mesh.device)
        regather = mesh.pipeline.size == 1  # a pipeline would gather again for each micro-batch in flight
        for layer in [module for module in part.modules() if isinstance(module, Layer)]:
            if isinstance(layer.ffn, LatentMoe) and mesh.experts.split.size > 1 and mesh.experts.shards.size > 1:
                shard(layer.ffn.routed, mesh.experts.shards, regather=regather)
            shard(layer, mesh.matrices.shards, regather=regather)
        shard(root, mesh.matrices.shards, regather=False)
        part.load_state_dict({name: self._as_shard(name, self.masters) for name in sharded}, assign=True, strict=False)
        for name in sharded:
            self.shards[name] = part.get_parameter(name)
            self.shards[name].grad = self._as_shard(name, self.grads)

    def _as_shard(self, name: str, tensors: dict[str, Tensor]) -> Tensor:
        """FSDP2 knows nothing of the split between expert ranks."""
        shapes, (split, shards, _) = self.bucket_of[name].shapes, self.bucket_of[name].spread
        return distributed(tensors[name], shapes[name][0] // split.size, [shards])

    def refresh_weights(self) -> None:
        for bucket in self.buckets:
            bucket.weight.copy_(bucket.master)
        self.refresh_shards()

    @torch.no_grad()
    def refresh_shards(self) -> None:
        """FSDP2 uses a master in place unless it is a short last shard, of which it keeps a padded copy."""
        for name, parameter in self.shards.items():
            parameter.to_local().copy_(self.masters[name])  # type: ignore[attr-defined]

    def stored(self, name: str, whole: Tensor) -> Tensor:
        """Of a tensor with a row for each of the parameter's, those that this rank stores, where it does."""
        bucket = self.bucket_of[name]
        return whole[bucket.rows[name].start : bucket.rows[name].stop].to(bucket.master.device)

    def scale_rows(self, name: str, factors: Tensor) -> None:
        self.weights[name].copy_(self.masters[name].mul_(self.stored(name, factors)))

    def zero_grads(self) -> None:
        torch._foreach_zero_([bucket.grad for bucket in self.buckets])

    def backward(self, loss: Tensor, last: bool) -> None:
        """`last` marks the step's last micro-batch, for an engine that reduces during backward."""
        loss.backward()

    def reduce_grads(self) -> Tensor:
        """Sum the gradients over replicas. Returns the norm of the whole model's, each element counted once."""
        # Under FSDP2, a new pipeline schedule clears `.grad`, and autograd then starts a sum of its own.
        for parameter, total in self.sums:
            if parameter.grad is not total:
                parameter.grad = total.add_(parameter.grad)
        squares = []
        for bucket in self.buckets:
            bucket.spread.replicas.sum_(bucket.grad)
            squares.append(self.norm(bucket) ** 2 / bucket.spread.replicas.size)
        return self.mesh.world.sum_(torch.stack(squares).sum()).sqrt()

    def norm(self, bucket: Bucket) -> Tensor:
        """Of this rank's part of the gradient."""
        dtype = torch.float64 if bucket.grad.is_cpu else None  # a CPU's fp32 norm drifts on long vectors
        return torch.linalg.vector_norm(bucket.grad, dtype=dtype).double().to(self.mesh.device)

    def state(self) -> dict[str, Tensor]:
        """Masters and moments by name, as views: loading into them restores the engine, after `refresh_weights`."""
        return {
            f"{kind}.{name}": self._as_saved(name, view)
            for bucket in self.buckets
            for kind, flat in {"model": bucket.master, **bucket.moments}.items()
            for name, view in bucket.views(flat).items()
        }

    def _as_saved(self, name: str, part: Tensor) -> Tensor:
        bucket = self.bucket_of[name]
        return distributed(part, bucket.shapes[name][0], [bucket.spread.split, bucket.spread.shards])
