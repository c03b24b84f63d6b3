"""`precision=fp8`: the kernels' large products take E4M3 operands, with a scale for each token and each output channel.

That covers forward and the input's gradient. Weight gradients sum over tokens, where these scales do not apply, so they
stay in bf16. It is a way of running the kernels, and is measured against the exact references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST = tl.constexpr(448.0)


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous E4M3 [..., rows, columns] and fp32 scales [..., rows] from a matrix or a stack, transposed or not."""
    stack = x if x.ndim == 3 else x[None]
    count, rows, columns = stack.shape
    codes, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty(x.shape[:-1], dtype=torch.float32)
    width = min(triton.next_power_of_2(columns), 8192 if x.stride(-1) == 1 else 128)
    height = 8192 // width
    grid = triton.cdiv(rows, height), count
    _quantise[grid](stack, codes, scales, rows, columns, *stack.stride(), height, width, num_warps=8)
    return codes, scales


def product(x: tuple[Tensor, Tensor], weight: Tensor) -> Tensor:
    """x @ weight.T in bf16, for a quantised x."""
    (codes, scales), (weight_codes, weight_scales) = x, quantise(weight)
    return torch._scaled_mm(
        codes, weight_codes.T, scales[:, None], weight_scales[None], out_dtype=torch.bfloat16, use_fast_accum=True
    )


@triton.jit
def _quantise(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: int, columns: int,
    matrix_stride: int, row_stride: int, column_stride: int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    x += matrix * matrix_stride + row * row_stride
    codes += (matrix * rows + row) * columns
    column = tl.arange(0, WIDTH).to(tl.int64)[None]
    front = tl.load(x + column * column_stride, (row < rows) & (column < columns), 0.0)  # often all of the row
    peaks = tl.abs(front)
    for start in range(WIDTH, columns, WIDTH):
        values = tl.load(x + (start + column) * column_stride, (row < rows) & (start + column < columns), 0.0)
        peaks = tl.maximum(peaks, tl.abs(values)).to(peaks.dtype)
    scale = tl.maximum(tl.max(peaks.to(tl.float32), 1, keep_dims=True), 1e-30) / LARGEST
    tl.store(scales + matrix * rows + row, scale, row < rows)
    tl.store(codes + column, front * (1 / scale), (row < rows) & (column < columns))
    for start in range(WIDTH, columns, WIDTH):
        inside = (row < rows) & (start + column < columns)
        values = tl.load(x + (start + column) * column_stride, inside, eviction_policy="evict_first")
        tl.store(codes + start + column, values * (1 / scale), inside)
