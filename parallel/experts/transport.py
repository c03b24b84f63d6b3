"""What the dispatcher asks of a transport: copy rows to the ranks that need them, and sum the answers back.

Tokens and lent experts travel alike, as rows. A rank receives them packed, by source rank and then by position.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.parallel.experts.planner import Plan
from k3train.parallel.group import Group


class Arrivals(NamedTuple):
    """What comes to this rank. A transport that never reads the device gives bounds for the two sizes."""

    rows: int
    pairs: int
    filled: Tensor  # [rows] bool: the rows that hold a token


class Transport[Route](ABC):
    """`Route` is a transport's own record of which rows go where."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    def buffer(self, name: str, rows: int, like: Tensor) -> Tensor:
        """Room for rows such as `like`'s. All layers share it, so it holds them only until the next call."""
        key, shape = (name, like.dtype), (rows, *like.shape[1:])
        if key not in self.buffers or len(self.buffers[key]) < math.prod(shape):
            self.buffers[key] = self.allocate(max(1, math.prod(shape)), like)
        return self.buffers[key][: math.prod(shape)].view(shape)

    def allocate(self, size: int, like: Tensor) -> Tensor:
        return like.new_empty(size)

    @abstractmethod
    def gather(self, x: Tensor) -> Tensor:
        """Every rank's x, stacked."""

    @abstractmethod
    def routes(self, plan: Plan, most_pairs: int) -> tuple[Route, Route, Arrivals]:
        """The routes of the tokens and of the loans. No routing gives a rank more than `most_pairs`."""

    @abstractmethod
    def spread(self, parcels: Sequence[tuple[Route, Tensor, Tensor]]) -> Callable[[], None]:
        """Start to copy each (route, rows, buffer) into that buffer on other ranks. Call the result to wait."""

    @abstractmethod
    def collect(self, parcels: Sequence[tuple[Route, Tensor, Tensor | None]]) -> list[Tensor]:
        """The adjoint. For each (route, answers, total), sum each row's answers, into the total if there is one."""
