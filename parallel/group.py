"""A process group whose collectives cost nothing when it has one member, so one process needs no code of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Group:
    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

    @property
    def ranks(self) -> list[int]:
        """The members' ranks in the world."""
        return dist.get_process_group_ranks(self.handle)

    def sum_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def max_(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, dist.ReduceOp.MAX, self.handle)
        return x

    def exchange(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """All-to-all: rank r gets the next `sent[r]` rows of x, and gives `received[r]` rows of the result."""
        return Exchange.apply(x, self.handle, list(sent), list(received)) if self.size > 1 else x

    def gather(self, x: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
        """All ranks' rows, in rank order. `sizes` gives their counts, if they differ."""
        if self.size == 1:
            return x
        sent = [len(x)] * self.size
        return self.exchange(x.expand(self.size, *x.shape).flatten(0, 1), sent, sizes or sent)

    def collect[T](self, value: T) -> list[T]:
        """Every rank's value. It is also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values


class Exchange(torch.autograd.Function):
    """Gradients go back the way their rows came."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, handle: dist.ProcessGroup, sent: list[int], received: list[int]) -> Tensor:
        ctx.back = handle, received, sent
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, handle)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Exchange.apply(grad, *ctx.back), None, None, None
