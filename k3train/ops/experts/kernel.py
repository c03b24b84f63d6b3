"""The routed experts on Triton kernels: group the pairs, multiply each group by its expert, sum over each token.

Backward keeps only the latents, the routing and the pre-activations. With `a` a pair's SiTU output, `p` its weight and
`δ` its token's gradient, it needs no expert's output: t = w2ᵀδ, ∂p = t·a, ∂a = p t, ∂w2 += δ (p a)ᵀ.

Shapes: T tokens, K experts a token, E experts, L latent width, W an expert's hidden width.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k3train.ops.card import card
from k3train.ops.dispatch import in_fp8
from k3train.ops.experts.groups import Groups, group_pairs, sum_rows
from k3train.ops.experts.products import activate, activate_backward, multiply
from k3train.ops.experts.reference import EXACT, Rounding
from k3train.ops.experts.weight_grads import add_outer_products
from k3train.ops.fp8 import is_large
from k3train.ops.grads import add_gradients
from k3train.ops.mx import FP4, FP8
from k3train.ops.mx.kernel import rounded

GATHERED_FROM, GROUPED_FROM = 512, 2048


class _Fp8(NamedTuple):
    """The products that run in fp8. Narrower ones would gain less than quantising their operands costs."""

    gathered: bool  # their left operand has a row for each token
    grouped: bool  # it has one for each pair
    outer: bool

    @classmethod
    def of(cls, down: Tensor) -> "_Fp8":
        _, latent, width = down.shape
        least = min(latent, width) if in_fp8() and card(down.device).hopper and latent % 16 == width % 16 == 0 else 0
        return cls(least >= GATHERED_FROM, least >= GROUPED_FROM, least > 0 and is_large(latent, width))


def experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    caps: tuple[float, float],
    pairs: int | None = None,
    borrowed: Sequence[Tensor] = (),
    rounding: Rounding = EXACT,
) -> Tensor:
    _, latent, width = down.shape
    if latent % 8 or width % 8:
        raise ValueError(f"The experts' kernels take widths that are multiples of 8, not {latent} and {width}.")
    tensors = (tensor.contiguous() for tensor in (x, weights, chosen, gate_up, down, *borrowed))
    return _Experts.apply(caps, rounding, chosen.numel() if pairs is None else pairs, *tensors)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, caps: tuple[float, float], rounding: Rounding, pairs: int,
        x: Tensor, weights: Tensor, chosen: Tensor, *stacks: Tensor,
    ) -> Tensor:  # fmt: skip
        gate_ups, downs = _matrices(stacks, rounding)
        x = rounded(x, FP8) if rounding.inputs else x
        groups = group_pairs(chosen, weights, sum(map(len, downs)), pairs)
        fp8 = _Fp8.of(downs[0])
        both, hidden = activate(x, gate_ups, groups, caps, fp8.gathered)
        hidden = rounded(hidden, FP8) if rounding.inputs else hidden
        ctx.save_for_backward(x, both, *groups)
        ctx.stacks, ctx.caps, ctx.rounding, ctx.fp8 = stacks, caps, rounding, fp8
        return sum_rows(multiply(hidden, [down.mT for down in downs], groups, fp8.grouped), groups.row_of_pair, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x, both, *routing), fp8 = ctx.saved_tensors, ctx.fp8
        (gate_ups, downs), groups, d_out = _matrices(ctx.stacks, ctx.rounding), Groups(*routing), d_out.contiguous()
        d_both, weighted_hidden, d_weight_of_row = activate_backward(
            d_out, downs, both, groups, ctx.caps, fp8.gathered, FP8 if ctx.rounding.inputs else None
        )
        d_weights = sum_rows(d_weight_of_row[:, None], groups.row_of_pair.view(-1, 1)).view_as(groups.row_of_pair)
        d_stacks: list[Tensor | None] = [None] * len(ctx.stacks)
        add = partial(_add_outer, groups, fp8.outer)
        d_stacks[1::2] = add_gradients(ctx.stacks[1::2], partial(add, d_out, weighted_hidden, transposed=False))
        del weighted_hidden  # the rows of d_x can take its memory
        d_stacks[::2] = add_gradients(ctx.stacks[::2], partial(add, x, d_both, transposed=True))
        d_x = sum_rows(multiply(d_both, gate_ups, groups, fp8.grouped), groups.row_of_pair)
        return None, None, None, d_x, d_weights, None, *d_stacks


def _matrices(stacks: Sequence[Tensor], rounding: Rounding) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Those of the first product and of the second. Rounding them again in backward is cheaper than keeping them."""
    stacks = [rounded(stack, FP4) for stack in stacks] if rounding.weights else stacks
    return stacks[::2], stacks[1::2]


def _add_outer(groups: Groups, fp8: bool, x: Tensor, rows: Tensor, *totals: Tensor, transposed: bool) -> None:
    add_outer_products([total.mT if transposed else total for total in totals], x, rows, groups, fp8)
