"""Dense projections on cuBLAS. Every sum around them happens in a product's epilogue, so autograd launches none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.ops.grads import grad_sum
from k3train.ops.matmul import add_product, wide_product


def linear(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    return Linears.apply(x, 0, add_to, weight)[0]


def linears(x: Tensor, weights: Sequence[Tensor], wide: int = 0) -> tuple[Tensor, ...]:
    return Linears.apply(x, wide, None, *weights)


class Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wide: int, add_to: Tensor | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.weights, ctx.added = weights, add_to is not None
        if add_to is not None:
            ctx.mark_dirty(add_to)
            return (add_to.addmm_(x, weights[0].T),)
        return tuple(wide_product(x, weight.T) if i < wide else x @ weight.T for i, weight in enumerate(weights))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        dx, weight_grads = None, []
        for grad, weight in zip(grads, ctx.weights, strict=True):
            grad = grad.to(x.dtype)
            dx = grad @ weight if dx is None else dx.addmm_(grad, weight)
            total, returned = grad_sum(weight)
            add_product(total, grad.T, x)
            weight_grads.append(returned)
        return dx, None, grads[0] if ctx.added else None, *weight_grads
