"""Replays work of a fixed shape as a CUDA graph, which takes the host's launch rate out of the step."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Recording:
    argument: Tensor
    graph: torch.cuda.CUDAGraph | None = None


class Graphs:
    """Runs functions that take one tensor and leave their results in tensors that outlive them."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device, self.enabled = device, enabled
        self.recordings: dict[Hashable, Recording] = {}

    def run(self, key: Hashable, function: Callable[[Tensor], None], argument: Tensor) -> None:
        """Calls with one key must do the same work. The first runs eagerly, compiling kernels; the second records.

        Work with collectives has the key None, and is never recorded.
        """
        recording = self.recordings.get(key)
        if recording is None:
            argument = argument.to(self.device, non_blocking=True, copy=True)
            function(argument)
            if self.enabled and key is not None:
                self.recordings[key] = Recording(argument)
            return
        recording.argument.copy_(argument, non_blocking=True)
        if recording.graph is None:
            # Graphs never overlap and keep nothing between replays, so one pool of memory serves them all.
            pool = next((other.graph.pool() for other in self.recordings.values() if other.graph), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):  # the loader pins memory meanwhile
                function(recording.argument)
            recording.graph = graph
        recording.graph.replay()

    def clear(self) -> None:
        """Free the graphs' memory, for other work or other shapes."""
        self.recordings.clear()
