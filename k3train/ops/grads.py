"""Lets a backward kernel add a weight's gradient straight into the engine's fp32 sum, and do so later."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from k3train.ops.branches import aside
from k3train.ops.precision import wide_dtype


def attach_sum(weight: Tensor, total: Tensor) -> None:
    """Make `total` the weight's lasting `.grad`: autograd and the kernels both add into it."""
    weight.grad_dtype = total.dtype
    weight.grad = total
    weight.__dict__["sums_in_place"] = True


def has_sum(weight: Tensor) -> bool:
    return "sums_in_place" in weight.__dict__ and weight.grad is not None


def add_gradients(weights: Sequence[Tensor], add: Callable[..., object]) -> list[Tensor | None]:
    """Calls `add` with a contiguous fp32 sum for each weight. Returns what backward should return for them.

    Pass the parameters themselves, kept on `ctx`: a saved tensor may come back as a copy that knows nothing of the sum.
    `add` may run on a side branch, so it must hold on to all that it reads.
    """
    if all(map(has_sum, weights)):
        aside(partial(add, *(weight.grad for weight in weights)))
        return [None] * len(weights)
    fresh = [None if has_sum(w) else w.new_zeros(w.shape, dtype=wide_dtype(w.dtype)) for w in weights]
    add(*(weight.grad if total is None else total for weight, total in zip(weights, fresh, strict=True)))
    return fresh


class Remade:
    """Marks an op's output as one that its backward can write again, for the price of the store.

    A product that takes such an input does not save it, and leaves its weight's gradient waiting here.
    """

    def __init__(self, ctx: Any, output: Tensor) -> None:
        self.shape, self.waiting = output.shape, list[Callable[[Tensor], object]]()
        if any(ctx.needs_input_grad):
            output.__dict__["remade"] = self

    @staticmethod
    def of(x: Tensor) -> "Remade | None":
        return x.__dict__.get("remade")

    def buffer(self, like: Tensor) -> Tensor | None:
        """Where to write the output again, if anything waits for it."""
        return like.new_empty(self.shape) if self.waiting else None

    def deliver(self, output: Tensor | None) -> None:
        while self.waiting and output is not None:
            self.waiting.pop(0)(output)
