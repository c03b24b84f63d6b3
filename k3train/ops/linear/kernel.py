"""Dense projections on cuBLAS. Every sum around them happens in a product's epilogue, so autograd launches none."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from k3train.ops import fp8
from k3train.ops.dispatch import in_fp8
from k3train.ops.grads import grad_sum
from k3train.ops.matmul import add_product, wide_product

FP8_FROM = 1024  # channels; on narrower matrices, quantising costs more than it saves


def linear(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    return Linears.apply(x, 0, add_to, weight)[0]


def linears(x: Tensor, weights: Sequence[Tensor], wide: int = 0, thin: int = 0) -> tuple[Tensor, ...]:
    if not thin:
        return Linears.apply(x, wide, None, *weights)
    sizes = [len(weight) for weight in weights[-thin:]]
    filler = x.new_zeros(-sum(sizes) % 16, x.shape[1])  # cuBLAS is slow on rows that are not aligned
    *products, joined = Linears.apply(x, wide, None, *weights[:-thin], torch.cat([*weights[-thin:], filler]))
    return *products, *joined.split([*sizes, len(filler)], 1)[:-1]


class Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, wide: int, add_to: Tensor | None, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x)
        ctx.weights, ctx.added = weights, add_to is not None
        ctx.narrow = [i >= wide and _takes_fp8(weight) for i, weight in enumerate(weights)]
        if add_to is not None:
            ctx.mark_dirty(add_to)
            return (_product(x, weights[0], ctx.narrow[0], add_to),)
        codes = cache(lambda: fp8.quantise(x))
        return tuple(
            wide_product(x, weight.T) if i < wide else fp8.product(codes(), weight) if ctx.narrow[i] else x @ weight.T
            for i, weight in enumerate(weights)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dx, weight_grads = ctx.saved_tensors, None, []
        for grad, weight, narrow in zip(grads, ctx.weights, ctx.narrow, strict=True):
            grad = grad.to(x.dtype)
            dx = _product(grad, weight.T, narrow, dx)
            total, returned = grad_sum(weight)
            add_product(total, grad.T, x)
            weight_grads.append(returned)
        return dx, None, grads[0] if ctx.added else None, *weight_grads


def _takes_fp8(weight: Tensor) -> bool:
    return in_fp8() and all(size >= FP8_FROM and size % 16 == 0 for size in weight.shape)


def _product(x: Tensor, weight: Tensor, narrow: bool, add_to: Tensor | None) -> Tensor:
    if narrow:
        y = fp8.product(fp8.quantise(x), weight)
        return y if add_to is None else add_to.add_(y)
    return x @ weight.T if add_to is None else add_to.addmm_(x, weight.T)
