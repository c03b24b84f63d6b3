"""MXFP4, in which the release stores its routed experts: 4-bit codes, and a power-of-two scale for each 32 columns."""

import torch
from torch import Tensor

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bits 0-2 of a code; bit 3 is its sign


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """fp32 [out, in] from uint8 [out, in / 2], the even column in the low nibble, and uint8 [out, in / 32]."""
    magnitudes = torch.tensor(MAGNITUDES, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, GROUP)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1)
