"""Block-scaled fp8 as one Triton pass each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.storage import reference

BLOCK = tl.constexpr(2048)  # elements a program
LARGEST = tl.constexpr(reference.LARGEST)


def encode(x: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x) // tile, dtype=torch.float32)
    _encode[(triton.cdiv(len(x), BLOCK.value),)](x, codes, scales, len(scales), tile)
    return codes, scales


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    x = torch.empty_like(codes, dtype=dtype)
    _decode[(triton.cdiv(len(x), BLOCK.value),)](x, codes, scales, len(scales), len(x) // len(scales))
    return x


@triton.jit
def _locate(tiles: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tiles, their elements, and which of them exist."""
    tile = tl.program_id(0).to(tl.int64) * (BLOCK // TILE) + tl.arange(0, BLOCK // TILE)[:, None]
    return tile, tile * TILE + tl.arange(0, TILE)[None], tile < tiles


@triton.jit(do_not_specialize=["tiles"])
def _encode(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, tiles: tl.tensor, TILE: tl.constexpr) -> None:
    tile, at, live = _locate(tiles, TILE)
    values = tl.load(x + at, live, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-30) / LARGEST
    steps = tl.abs(values) * (1 / scale)
    code = tl.floor(tl.minimum(steps, tl.minimum(32 + steps / 2, 64 + steps / 4)) + 0.5)
    tl.store(codes + at, tl.where(values < 0, -code, code).to(tl.int8), live)
    tl.store(scales + tile, scale, live)


@triton.jit(do_not_specialize=["tiles"])
def _decode(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, tiles: tl.tensor, TILE: tl.constexpr) -> None:
    tile, at, live = _locate(tiles, TILE)
    signed = tl.load(codes + at, live, 0).to(tl.float32)
    code = tl.abs(signed)
    steps = tl.maximum(code, tl.maximum(2 * code - 64, 4 * code - 256))
    tl.store(x + at, tl.where(signed < 0, -steps, steps) * tl.load(scales + tile, live, 0.0), live)
