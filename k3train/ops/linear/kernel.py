"""Dense projections on cuBLAS. Every sum around them happens in a product's epilogue, so autograd launches none."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from k3train.ops import fp8
from k3train.ops.card import card
from k3train.ops.experts.tiles import TILE
from k3train.ops.experts.weight_grads import add_fp8_product
from k3train.ops.grads import Remade, add_gradients, has_sum
from k3train.ops.matmul import add_product, wide_product


def linear(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    return Linears.apply(x, 0, 0, add_to, weight)[0]


def linears(x: Tensor, weights: Sequence[Tensor], wide: int = 0, thin: int = 0) -> tuple[Tensor, ...]:
    return Linears.apply(x, wide, thin, None, *weights)


class Linears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, wide: int, thin: int, add_to: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.remade = Remade.of(x) if all(map(has_sum, weights)) else None
        ctx.save_for_backward(None if ctx.remade else x)
        ctx.weights, ctx.thin, ctx.added = weights, thin, add_to is not None
        matrices = _joined(weights, thin, 0)
        ctx.narrow = [i >= wide and fp8.suits(matrix) for i, matrix in enumerate(matrices)]
        codes = cache(lambda: fp8.quantise(x))

        def product(i: int) -> Tensor:
            if ctx.narrow[i]:
                return fp8.product(codes(), fp8.quantise(matrices[i]))
            return wide_product(x, matrices[i].T) if i < wide else x @ matrices[i].T

        if add_to is not None:
            ctx.mark_dirty(add_to)
            return (add_to.add_(product(0)) if ctx.narrow[0] else add_to.addmm_(x, weights[0].T),)
        products = [product(i) for i in range(len(matrices))]
        ctx.joined = matrices[-1:] if thin else []
        return (*products[:-1], *_parts(products[-1], weights[-thin:], 1)) if thin else tuple(products)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weights, thin = ctx.weights, ctx.thin
        joined = _joined([grad.to(weights[0].dtype) for grad in grads], thin, 1)
        dx = _input_grad(joined, (*weights[:-thin], *ctx.joined) if thin else weights, any(ctx.narrow))

        def weight_grads(x: Tensor) -> list[Tensor | None]:
            return add_gradients(weights, partial(_add_products, joined, x, thin, ctx.narrow))

        if ctx.remade:
            ctx.remade.waiting.append(weight_grads)
        d_weights = [None] * len(weights) if ctx.remade else weight_grads(*ctx.saved_tensors)
        return dx, None, None, grads[0] if ctx.added else None, *d_weights


def _joined(tensors: Sequence[Tensor], thin: int, dim: int) -> Sequence[Tensor]:
    """With the last `thin` of them as one, filled to a multiple of 16: cuBLAS is slow on rows that are not aligned."""
    if not thin:
        return tensors
    shape = list(tensors[-1].shape)
    shape[dim] = -sum(tensor.shape[dim] for tensor in tensors[-thin:]) % 16
    return *tensors[:-thin], torch.cat([*tensors[-thin:], tensors[-1].new_zeros(shape)], dim)


def _parts(joined: Tensor, weights: Sequence[Tensor], dim: int) -> tuple[Tensor, ...]:
    sizes = [len(weight) for weight in weights]
    return joined.narrow(dim, 0, sum(sizes)).split(sizes, dim)


def _add_products(grads: Sequence[Tensor], x: Tensor, thin: int, narrow: Sequence[bool], *totals: Tensor) -> None:
    whole_tiles = len(x) > 0 and len(x) % TILE.value == 0
    for total, grad, takes_fp8 in zip(totals[: len(totals) - thin], grads, narrow, strict=False):
        if takes_fp8 and fp8.is_large(*total.shape) and whole_tiles and card(x.device).hopper:
            add_fp8_product(total, grad, x)
        else:
            add_product(total, grad.T, x)
    if thin:
        torch._foreach_add_(totals[-thin:], _parts(wide_product(grads[-1].T, x), totals[-thin:], 0))


def _input_grad(grads: Sequence[Tensor], matrices: Sequence[Tensor], narrow: bool) -> Tensor:
    """fp8 cannot add in its epilogue, so it takes all that it can as one product: quantising joins them for nothing."""
    pairs = sorted(zip(grads, matrices, strict=True), key=lambda pair: len(pair[1]))  # a long sum hides reading dx
    if narrow:
        lefts, rights = zip(*((grad.contiguous(), m.T) for grad, m in pairs if len(m) % 16 == 0), strict=True)
        dx, rest = fp8.product(fp8.quantise(*lefts), fp8.quantise(*rights)), [p for p in pairs if len(p[1]) % 16]
    else:
        dx, rest = torch.mm(*pairs[0]), pairs[1:]
    for grad, matrix in rest:
        dx.addmm_(grad, matrix)
    return dx
