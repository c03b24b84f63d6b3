"""Block-scaled fp8 in plain torch. The format is E2M5, with an fp32 scale for each tile.

With a scale for so few values, bits are better spent on the mantissa than on range: the error is a quarter of E4M3's.
Counted in its smallest step, E2M5 goes by ones to 64, by twos to 128 and by fours to 252. Codes number those values.
"""

import torch
from torch import Tensor

TILE, LEAST_TILE = 128, 16
LARGEST = 252.0


def encode(x: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """int8 codes [N] and scales [N / tile] of x [N]."""
    tiles = x.view(-1, tile).float()
    scales = tiles.abs().amax(1).clamp(min=1e-30) / LARGEST
    steps = tiles.abs() / scales[:, None]
    codes = (steps.minimum(32 + steps / 2).minimum(64 + steps / 4) + 0.5).floor()
    return codes.copysign(tiles).to(torch.int8).flatten(), scales


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    tiles = codes.view(len(scales), -1).float()
    steps = tiles.abs().maximum(2 * tiles.abs() - 64).maximum(4 * tiles.abs() - 256)
    return (steps.copysign(tiles) * scales[:, None]).to(dtype).flatten()
