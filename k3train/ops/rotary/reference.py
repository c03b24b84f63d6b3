"""Rotary position embedding in plain torch. T tokens, H heads, D channels."""

import torch
from torch import Tensor

from k3train.ops.precision import widen


def rotated(
    qkv: Tensor,  # [T, 3, H, D], which may be overwritten
    turns: Tensor,  # [T, D / 2] complex, of size 1: the angle of each pair of neighbouring channels
) -> tuple[Tensor, Tensor, Tensor]:  # 3 x [T, H, D]
    """The queries and keys, rotated, and the values as they are."""
    qk, v = qkv.split([2, 1], 1)
    pairs = torch.view_as_complex(widen(qk).unflatten(3, (-1, 2)))
    q, k = torch.view_as_real(pairs * turns[:, None, None]).flatten(3).to(qkv.dtype).unbind(1)
    return q, k, v.squeeze(1)
