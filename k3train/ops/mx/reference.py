"""The MX formats in plain torch: small floats, of which each 32 neighbours share a power-of-two scale."""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 32


class Format(NamedTuple):
    mantissa: int  # bits
    lowest: int  # the exponents of its normal numbers
    highest: int
    largest: float


FP4, FP8 = Format(1, 0, 2, 6.0), Format(3, -6, 8, 448.0)  # E2M1 and E4M3


def quantise(x: Tensor, to: Format) -> tuple[Tensor, Tensor]:
    """The nearest elements [..., groups, 32] and their scales [..., groups, 1], as compressed-tensors chooses them."""
    groups = x.float().unflatten(-1, (-1, GROUP))
    # A quarter added to the mantissa carries into the exponent from 1.75 on.
    exponents = ((groups.abs().amax(-1, keepdim=True).view(torch.int32) + (1 << 21)) >> 23) - 127
    scales = torch.exp2((exponents - to.highest).clamp(min=-127))
    elements = groups / scales
    steps = torch.exp2((elements.frexp().exponent - 1).clamp(min=to.lowest) - to.mantissa)
    return ((elements / steps).round() * steps).clamp(-to.largest, to.largest), scales


def rounded(x: Tensor, to: Format) -> Tensor:
    """What the format keeps of x in bf16, whatever precision it is held in. It has no gradient."""
    return torch.mul(*quantise(x.detach().bfloat16(), to)).flatten(-2).to(x.dtype)
