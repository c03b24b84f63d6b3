"""Lets a backward kernel add a weight's gradient straight into the engine's fp32 sum."""

import torch
from torch import Tensor

from k3train.ops.precision import wide_dtype


def attach_sum(weight: Tensor, total: Tensor) -> None:
    """Make `total` the weight's lasting `.grad`: autograd and the kernels both add into it."""
    weight.grad_dtype = total.dtype
    weight.grad = total
    weight.__dict__["sums_in_place"] = True


def grad_sum(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The contiguous fp32 tensor to add this weight's gradient into, and what backward then returns for it.

    Pass the parameter itself, kept on `ctx`: a saved tensor may come back as a copy that knows nothing of the sum.
    """
    if weight.__dict__.get("sums_in_place") and weight.grad is not None:
        return weight.grad, None
    fresh = torch.zeros(weight.shape, dtype=wide_dtype(weight.dtype), device=weight.device)
    return fresh, fresh
