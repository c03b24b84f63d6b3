"""The routed experts on Triton kernels: group the pairs, multiply each group by its expert, sum over each token.

Backward keeps only the latents, the routing and the pre-activations. With `a` a pair's SiTU output, `p` its weight and
`δ` its token's gradient, it needs no expert's output: t = w2ᵀδ, ∂p = t·a, ∂a = p t, ∂w2 += δ (p a)ᵀ.

Shapes: T tokens, K experts a token, E experts, L latent width, W an expert's hidden width.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from k3train.ops.experts.groups import Groups, group_pairs, sum_rows
from k3train.ops.experts.products import activate, activate_backward, multiply
from k3train.ops.experts.weight_grads import add_outer_products
from k3train.ops.grads import grad_sum


def experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Tensor,
    down: Tensor,
    caps: tuple[float, float],
    pairs: int | None = None,
    borrowed: Sequence[Tensor] = (),
) -> Tensor:
    _, latent, width = down.shape
    if latent % 8 or width % 8:
        raise ValueError(f"The experts' kernels take widths that are multiples of 8, not {latent} and {width}.")
    tensors = (tensor.contiguous() for tensor in (x, weights, chosen, gate_up, down, *borrowed))
    return _Experts.apply(caps, chosen.numel() if pairs is None else pairs, *tensors)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, caps: tuple[float, float], pairs: int, x: Tensor, weights: Tensor, chosen: Tensor, *stacks: Tensor
    ) -> Tensor:
        gate_ups, downs = stacks[::2], stacks[1::2]
        groups = group_pairs(chosen, weights, sum(map(len, downs)), pairs)
        both, hidden = activate(x, gate_ups, groups, caps)
        ctx.save_for_backward(x, both, *groups)
        ctx.stacks, ctx.caps = stacks, caps
        return sum_rows(multiply(hidden, [down.mT for down in downs], groups), groups.row_of_pair, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, both, *routing = ctx.saved_tensors
        gate_ups, downs, groups, d_out = ctx.stacks[::2], ctx.stacks[1::2], Groups(*routing), d_out.contiguous()
        sums, d_stacks = zip(*map(grad_sum, ctx.stacks), strict=True)
        d_both, weighted_hidden, d_weight_of_row = activate_backward(d_out, downs, both, groups, ctx.caps)
        d_weights = sum_rows(d_weight_of_row[:, None], groups.row_of_pair.view(-1, 1)).view_as(groups.row_of_pair)
        add_outer_products(sums[1::2], d_out, weighted_hidden, groups)
        del weighted_hidden  # the rows of d_x can take its memory
        add_outer_products([total.mT for total in sums[::2]], x, d_both, groups)
        d_x = sum_rows(multiply(d_both, gate_ups, groups), groups.row_of_pair)
        return None, None, d_x, d_weights, None, *d_stacks
