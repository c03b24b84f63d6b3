"""A process group whose collectives cost nothing when it has one member, so one process needs no code of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    handle: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1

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
        if self.size == 1:
            return x
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), list(received), list(sent), self.handle)
        return result

    def collect(self, value: T) -> list[T]:
        """Every rank's value. It is also a barrier."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values
