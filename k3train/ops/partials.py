"""Finishes a vector's gradient, of which each program of a backward kernel left a partial sum."""

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS = tl.constexpr(512), tl.constexpr(16)  # of a tile; narrow, so that a short vector has many programs


def summed(partials: Tensor) -> Tensor:
    """`partials.sum(0)` for a contiguous fp32 tensor, in a fixed order. torch leaves most of the card idle on these."""
    out = partials.new_empty(partials.shape[1:])
    _sum_partials[(triton.cdiv(out.numel(), COLUMNS.value),)](partials, out, len(partials), out.numel(), num_warps=8)
    return out


@triton.jit(do_not_specialize=["rows"])
def _sum_partials(partials: tl.tensor, out: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> None:
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total += tl.load(partials + row * columns + column[None, :], (row < rows) & (column < columns)[None, :], 0.0)
    tl.store(out + column, tl.sum(total, 0), column < columns)
