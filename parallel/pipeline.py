"""Pipeline parallelism on torch's 1F1B schedules, for stages that pass on a growing stack of tensors.

Stage s runs on rank s mod P. The front of the stack stops changing, so a rank keeps it for its next stage, and a hop
carries only what the next rank lacks. Kept tensors' gradients add up on the rank and return with the earlier stage's.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from k3train.parallel.group import Group


class Cut(NamedTuple):
    """The stack between two stages."""

    tensors: int
    final: int  # how many, from the front, no later stage changes


def balanced_stages(costs: Sequence[float], stages: int) -> list[range]:
    """Consecutive layers for each stage, at least one, with the least sum of squared costs."""
    before, layers = [0.0, *accumulate(costs)], len(costs)
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [0])}  # by the number of layers placed
    for stage in range(stages):
        best = {
            stop: min(
                (total + (before[stop] - before[start]) ** 2, [*edges, stop])
                for start, (total, edges) in best.items()
                if start < stop
            )
            for stop in range(stage + 1, layers + 1)
        }
    return [range(*span) for span in pairwise(best[layers][1])]


class Stage(nn.Module):
    """`part(*arguments, stack)` returns the next stack, or the loss if it is the last."""

    def __init__(self, part: nn.Module, pipeline: "Pipeline", index: int) -> None:
        super().__init__()
        self.part, self.pipeline, self.index = part, pipeline, index
        self.coming: Iterator[tuple[int, Sequence[object]]] = iter(())  # a stage takes its micro-batches in order

    def forward(self, hop: Tensor) -> Tensor:
        pipeline, (number, arguments) = self.pipeline, next(self.coming)
        stack = (*pipeline.kept.pop(number, ()), *hop.unbind()) if self.index else ()
        result = self.part(*arguments, stack)
        if self.index == len(pipeline.cuts):
            pipeline.losses.append(result.detach())
            return result
        kept = result[: pipeline.has(self.index + pipeline.group.size)]
        pipeline.kept[number] = copies = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in kept]
        return Rejoin.apply(copies, torch.stack(result[pipeline.has(self.index + 1) :]), *kept)


class Rejoin(torch.autograd.Function):
    """Passes the hop through. In backward, hands the kept tensors the gradients that their copies have collected."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], hop: Tensor, *kept: Tensor) -> Tensor:
        ctx.copies = copies
        return hop

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, grad, *(copy.grad for copy in ctx.copies)


class Pipeline:
    def __init__(self, parts: Sequence[nn.Module], cuts: Sequence[Cut], group: Group) -> None:
        """`parts` are this rank's stages, and `cuts` lie between all stages of all ranks."""
        self.cuts, self.group = cuts, group
        self.stages = [Stage(part, self, group.rank + i * group.size) for i, part in enumerate(parts)]
        self.kept: dict[int, list[Tensor]] = {}
        self.losses: list[Tensor] = []
        self.built_for: object = None

    def has(self, stage: int) -> int:
        """How much of this stage's stack its rank kept from its stage before."""
        return self.cuts[stage - self.group.size].final if self.group.size <= stage <= len(self.cuts) else 0

    def run(
        self, arguments: Sequence[Sequence[object]], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> list[Tensor]:
        """Forward, and backward unless gradients are off, over a multiple of P micro-batches.

        Each tensor of the stack has this shape and dtype. Returns the losses, on the last rank.
        """
        count, training = len(arguments), torch.is_grad_enabled()
        if self.built_for != (count, shape, training):  # torch's stages keep the buffers of their first shape
            self.built_for, self.step = (count, shape, training), self._schedule(count, shape, dtype, device)
        self.kept, self.losses = {}, []
        for stage in self.stages:
            stage.coming = enumerate(arguments)
        nothing = [torch.zeros(count, dtype=dtype, device=device)] if self.group.rank == 0 else []
        self.step(*nothing, target=torch.arange(count), return_outputs=False)
        return self.losses

    def _schedule(
        self, count: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> Callable[..., object]:
        from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

        from k3train.parallel.receiving import LeanStage

        training = torch.is_grad_enabled()

        def example(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(shape, dtype=dtype, device="meta", requires_grad=training)

        # With shapes given, torch runs no trial pass, which would count its tokens in the router's statistics.
        hops = [example(cut.tensors - self.has(after), *shape) for after, cut in enumerate(self.cuts, 1)]
        ends = [example(1).detach(), *hops, example(dtype=torch.promote_types(dtype, torch.float32))]
        stages = [
            LeanStage(s, s.index, len(ends) - 1, device, ends[s.index], ends[s.index + 1], group=self.group.handle)
            for s in self.stages
        ]
        kind: Any = ScheduleInterleaved1F1B if len(stages) > 1 else Schedule1F1B
        schedule = kind(stages if len(stages) > 1 else stages[0], count, lambda loss, _: loss, scale_grads=False)
        return schedule.step if training else schedule.eval
