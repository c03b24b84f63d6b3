"""What kernels that hold whole rows of a [T, W] tensor share: their tiles, and RMSNorm on a tile."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from k3train.ops.card import card
from k3train.ops.fastmath import INTERPRETED

MAX_WIDTH = 16384
REGISTERS = 65536  # of one processor


class Tile(NamedTuple):
    """Keyword arguments of a launch."""

    ROWS: int
    COLUMNS: int
    num_warps: int
    maxnreg: int

    def to_cover(self, tokens: int) -> int:
        return triton.cdiv(tokens, self.ROWS)

    def resident(self, tokens: int, device: torch.device) -> int:
        """Programs for a backward kernel: as many as run at once, since each keeps its own sum of gradients."""
        return min(self.to_cover(tokens), card(device).processors * (REGISTERS // (32 * self.num_warps * self.maxnreg)))


def tile_for(width: int, backward: bool = False) -> Tile:
    """32 values to a thread, and no more warps than one row needs: sums across warps are slow."""
    if width > MAX_WIDTH:
        raise ValueError(f"The norm kernels hold rows of at most {MAX_WIDTH} channels, not {width}")
    columns = triton.next_power_of_2(width)
    warps = triton.cdiv(columns, 1024)
    return Tile(triton.cdiv(1024, columns), columns, warps, min(255 if backward else 128, REGISTERS // (32 * warps)))


@triton.jit
def locate(
    tile: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's rows [ROWS, 1] and columns [1, COLUMNS], and where both are inside the tensor."""
    rows = (tile * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, (rows < tokens) & (columns < WIDTH)


@triton.jit
def own_tiles(tokens: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last-plus-one of the tiles that this resident program works through."""
    tiles, program = tl.cdiv(tokens, ROWS).to(tl.int64), tl.program_id(0)
    return tiles * program // tl.num_programs(0), tiles * (program + 1) // tl.num_programs(0)


@triton.jit
def prefetch(x: tl.tensor, rows: tl.tensor, stride: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Start these rows on their way to the L2 cache. That keeps memory busy during reductions, at no registers."""
    if not INTERPRETED:
        columns = 16 * tl.arange(0, triton.next_power_of_2(triton.cdiv(WIDTH, 16)))[None, :]
        sectors = x + tl.minimum(rows, tokens - 1) * stride + tl.minimum(columns, WIDTH - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [sectors], tl.int32, is_pure=False, pack=1)


@triton.jit
def load(pointers: tl.tensor, inside: tl.tensor, LAST_USE: tl.constexpr = False) -> tl.tensor:
    """`LAST_USE` leaves the cache to what will be read again."""
    return tl.load(pointers, inside, other=0.0, eviction_policy="evict_first" if LAST_USE else "").to(tl.float32)


@triton.jit
def load_vector(vector: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, COLUMNS)[None, :]
    return load(vector + columns, columns < WIDTH)


@triton.jit
def store_vector(vectors: tl.tensor, index: tl.tensor, x: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Store the sum of x's rows as vectors[index]."""
    columns = tl.arange(0, x.shape[1])
    tl.store(vectors + index * WIDTH + columns, tl.sum(x, 0), columns < WIDTH)


@triton.jit
def row_dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.sum(a * b, 1, keep_dims=True)


@triton.jit
def inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(row_dot(x, x) / WIDTH + eps)


@triton.jit
def norm_gradients(
    x: tl.tensor, gain: tl.tensor, d_out: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gradient of x, each row's share of the gain's, and the norm's output."""
    scale = inverse_rms(x, eps, WIDTH)
    unit, d_unit = x * scale, d_out * gain
    return scale * (d_unit - unit * (row_dot(d_unit, unit) / WIDTH)), d_out * unit, unit * gain
