"""Replays work of a fixed shape as a CUDA graph, which takes the host's launch rate out of the step."""

from collections.abc import Callable, Hashable
from functools import cache

import torch
from torch import Tensor

from k3train.ops.branches import branching


class Graphs:
    """Runs functions that take one tensor and leave their results in tensors that outlive them."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device, self.enabled = device, enabled
        self.warm: set[Hashable] = set()
        self.recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, key: Hashable, function: Callable[[Tensor], None], argument: Tensor) -> None:
        """Calls with one key must do the same work. The first runs eagerly, compiling kernels; the second records.

        Work with collectives has the key None, and is never recorded.
        """
        if self.enabled and key is not None and key not in self.warm:
            self.free()
            self.warm.add(key)
        elif self.enabled and key is not None:
            graph, slot = self.recorded.get(key) or self._record(key, function, argument)
            slot.copy_(argument, non_blocking=True)
            return graph.replay()
        return function(argument.to(self.device, non_blocking=True))

    def free(self) -> None:
        """Give up the graphs' memory, which eager work cannot use. They are recorded again when next needed."""
        if self.recorded:
            self.recorded.clear()
            torch.cuda.empty_cache()  # or their pool stays until the card is full, and loading a kernel finds no room

    def _record(
        self, key: Hashable, function: Callable[[Tensor], None], like: Tensor
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        # Graphs never overlap and keep nothing between replays, so one pool of memory serves them all.
        pool = next((graph.pool() for graph, _ in self.recorded.values()), None)
        graph, slot = torch.cuda.CUDAGraph(), torch.empty_like(like, device=self.device)
        # The loader's thread pins memory meanwhile.
        with torch.cuda.graph(graph, pool, _main_branch(), capture_error_mode="thread_local"), branching():
            function(slot)
        self.recorded[key] = graph, slot
        return graph, slot


@cache
def _main_branch() -> torch.cuda.Stream:
    return torch.cuda.Stream(priority=-1)
