"""The routed experts in plain torch, one expert at a time.

Shapes: T tokens, K experts a token, E experts, L latent width, W an expert's hidden width.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.ops.gates.reference import situ_glu
from k3train.ops.mx.reference import FP4, FP8, Format, rounded
from k3train.ops.precision import wide_dtype


class Rounding(NamedTuple):
    """Quantisation-aware training. Gradients pass straight through the rounding."""

    weights: bool = False  # to MXFP4
    inputs: bool = False  # of all three matrices, to MXFP8


EXACT = Rounding()


def experts(
    x: Tensor,  # [T, L]
    weights: Tensor,  # [T, K] fp32
    chosen: Tensor,  # [T, K] int32: an expert, or -1 for no pair
    gate_up: Tensor,  # [E, 2W, L]: each expert's w1 rows, then its w3 rows
    down: Tensor,  # [E, L, W]: each expert's w2
    caps: tuple[float, float],  # SiTU's
    pairs: int | None = None,  # a promise that at most this many of `chosen` are not -1; it sizes the kernel's buffers
    borrowed: Sequence[Tensor] = (),  # a second `gate_up` and `down` of the same shapes, for experts E to 2E - 1
    rounding: Rounding = EXACT,
) -> Tensor:  # [T, L]
    """The weighted sum of each token's experts."""
    stacks = [_straight_through(stack, FP4, rounding.weights) for stack in (gate_up, down, *borrowed)]
    x = _straight_through(x, FP8, rounding.inputs)
    w13s, w2s = ([matrix for stack in stacks[i::2] for matrix in stack] for i in range(2))
    absent, *counts = torch.bincount(chosen.flatten() + 1, minlength=len(w2s) + 1).tolist()
    order = chosen.flatten().argsort(stable=True)[absent:]
    tokens = order // chosen.shape[1]
    latents, shares = x.index_select(0, tokens), weights.flatten().index_select(0, order)[:, None]
    total = torch.zeros_like(x, dtype=wide_dtype(x.dtype))
    groups = zip(tokens.split(counts), latents.split(counts), shares.split(counts), w13s, w2s, strict=True)
    for group, z, p, w13, w2 in groups:
        if len(group) or torch.is_grad_enabled():  # in training, even an idle expert needs its gradient of zeros
            total.index_add_(0, group, p * (_straight_through(situ_glu(z @ w13.T, caps), FP8, rounding.inputs) @ w2.T))
    return total.to(x.dtype)


def _straight_through(x: Tensor, to: Format, on: bool) -> Tensor:
    return rounded(x, to) + (x - x.detach()) if on else x
