"""The elementwise gates in plain torch.

Shapes: T tokens, W width.
"""

import math

import torch
from torch import Tensor

from k3train.ops.precision import widen


def situ_glu(
    both: Tensor,  # [T, 2W]: the gate's columns, then the up projection's
    caps: tuple[float, float],  # the soft limits of the gate and of the up projection
) -> Tensor:  # [T, W]
    """SwiGLU with both linear factors capped by a tanh. The sigmoid sees the uncapped gate."""
    gate, up = widen(both).chunk(2, -1)
    gate_cap, up_cap = caps
    return (_capped(gate, gate_cap) * gate.sigmoid() * _capped(up, up_cap)).to(both.dtype)


def _capped(x: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(x / cap) if cap < math.inf else x


def sigmoid_gate(
    x: Tensor,  # [T, W]
    gate: Tensor,  # [T, W]
) -> Tensor:  # [T, W]
    return (widen(x) * widen(gate).sigmoid()).to(x.dtype)
