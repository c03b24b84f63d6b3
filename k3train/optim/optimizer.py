"""Muon for the buckets that have a block shape, AdamW for the rest. A step never waits for the device."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from k3train.config.optim import OptimConfig
from k3train.ops.branches import aside, join
from k3train.ops.muon import advance, descend
from k3train.optim.bucket import Bucket
from k3train.optim.muon import orthogonalise_

FILLS_CARD = 1 << 27  # elements; a side branch would gain nothing, and it has a pool of memory to itself


class Optimizer:
    def __init__(
        self, config: OptimConfig, buckets: Sequence[Bucket], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config, self.buckets, self.dtype = config, buckets, dtype
        self.updates = torch.zeros((), dtype=torch.float32, device=device)  # skipped steps do not count

    def step(self, lr: Tensor, scale: Tensor) -> None:
        """Update masters and compute weights from the summed gradients times `scale`."""
        for lane, bucket in enumerate(self.buckets):
            if len(bucket.master) < FILLS_CARD:
                aside(partial(self._update, bucket, lr, scale), lane)
            else:
                self._update(bucket, lr, scale)
        join()
        self.updates += 1

    def _update(self, bucket: Bucket, lr: Tensor, scale: Tensor) -> None:
        decay = self.config.weight_decay if bucket.role.decay else 0.0
        if bucket.role.block:
            self._muon(bucket, lr, scale, decay, gain=0.2 * max(bucket.role.block) ** 0.5)  # AdamW's size of step
        else:
            self._adamw(bucket, lr, scale, decay)

    def _muon(self, bucket: Bucket, lr: Tensor, scale: Tensor, decay: float, gain: float) -> None:
        direction = torch.empty_like(bucket.master, dtype=self.dtype)
        advance(direction, bucket.moments["momentum"], bucket.grad, scale, self.config.momentum, self.config.nesterov)
        descend(bucket.owners.apply(orthogonalise_, direction), bucket.master, bucket.weight, lr, gain, decay)

    def _adamw(self, bucket: Bucket, lr: Tensor, scale: Tensor, decay: float) -> None:
        config, (mean, variance) = self.config, bucket.moments.values()
        lr, scale, updates = (x.to(bucket.master.device) for x in (lr, scale, self.updates))  # it may be offloaded
        adamw(
            [bucket.master], [scale * bucket.grad], [mean], [variance], [], [updates.clone()],
            lr=lr.float(), beta1=config.beta1, beta2=config.beta2, eps=config.eps, weight_decay=decay,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip
        bucket.weight.copy_(bucket.master)
