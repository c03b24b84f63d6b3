"""Rounding to an MX format as a Triton function on a tile, and as one pass over a tensor."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.mx import reference
from k3train.ops.mx.reference import Format

GROUP, ROWS = tl.constexpr(reference.GROUP), tl.constexpr(64)


def rounded(x: Tensor, to: Format) -> Tensor:
    out, groups = torch.empty_like(x := x.contiguous()), x.numel() // GROUP.value
    _round[(triton.cdiv(groups, ROWS.value),)](x, out, groups, tuple(to))
    return out


@triton.jit
def round_tile(x: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """fp32 [rows, a multiple of 32]. Exponents are handled in place, as the upper bits of a float."""
    bits = x.reshape(x.numel // GROUP, GROUP).to(tl.int32, bitcast=True)
    bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000  # to bf16
    sizes = bits & 0x7FFFFFFF
    scale = tl.maximum(((tl.max(sizes, 1, keep_dims=True) + (1 << 21)) >> 23) - TO[2], 1)
    # Adding a number whose last bit is worth one step rounds to the nearest step, and a tie to the even one.
    shifter = ((tl.maximum(sizes >> 23, scale + TO[1]) + 23 - TO[0]) << 23).to(tl.float32, bitcast=True)
    nearest = (sizes.to(tl.float32, bitcast=True) + shifter) - shifter
    largest = TO[3] * (scale << 23).to(tl.float32, bitcast=True)
    nearest = tl.where(nearest > largest, largest, nearest)
    return tl.where(bits < 0, -nearest, nearest).reshape(x.shape)


@triton.jit(do_not_specialize=["groups"])
def _round(x: tl.tensor, out: tl.tensor, groups: tl.tensor, TO: tl.constexpr) -> None:
    group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    at = group * GROUP + tl.arange(0, GROUP)[None, :]
    tl.store(out + at, round_tile(tl.load(x + at, group < groups).to(tl.float32), TO), group < groups)
