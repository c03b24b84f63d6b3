"""`precision=fp8`: the kernels' large products take E4M3 operands, scaled along the axes that are not summed over.

That is a scale for each token and each output channel; in a weight's gradient, for each channel of either side.
It is a way of running the kernels, and is measured against the exact references.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LARGEST, SMALLEST_PEAK = tl.constexpr(448.0), tl.constexpr(1e-30)
HEIGHT, WIDTH = tl.constexpr(128), tl.constexpr(64)  # of a tile that is transposed
TALL = tl.constexpr(4)  # tiles whose peaks one program finds


def is_large(rows: int, columns: int) -> bool:
    """Whether a matrix repays extra passes over memory, such as transposing both operands of its gradient."""
    return rows * columns >= 1500 * (rows + columns)


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous E4M3 [..., rows, columns] and fp32 scales [..., rows] from a matrix or a stack, transposed or not."""
    if x.stride(-1) != 1:
        return quantise_columns(x.mT)
    rows, codes, scales = x.flatten(0, -2), *_results(x, x.shape)
    width = min(triton.next_power_of_2(x.shape[-1]), 8192)
    height = max(4096 // width, 1)
    _quantise[(triton.cdiv(len(rows), height),)](rows, codes, scales, *rows.shape, rows.stride(0), height, width)
    return codes, scales


def quantise_columns(x: Tensor, index: Tensor | None = None, used: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`quantise(x[..., index, :].mT)`. `used` [1] bounds the rows that hold anything, in tiles of 128."""
    *matrices, rows, columns = x.shape
    rows, stack = rows if index is None else len(index), x if matrices else x[None]
    codes, scales = _results(x, (*matrices, columns, rows))
    peaks, down, across = torch.zeros_like(scales), triton.cdiv(rows, HEIGHT.value), triton.cdiv(columns, WIDTH.value)
    source = stack, index, used, rows, columns, *stack.stride()[:2]
    _column_peaks[(triton.cdiv(down, TALL.value) * across, len(stack))](peaks, *source)
    _transpose[(down * across, len(stack))](codes, scales, peaks, *source)
    return codes, scales


def _results(x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    return x.new_empty(shape, dtype=torch.float8_e4m3fn), x.new_empty(shape[:-1], dtype=torch.float32)


def product(x: tuple[Tensor, Tensor], weight: Tensor) -> Tensor:
    """x @ weight.T in bf16, for a quantised x."""
    (codes, scales), (weight_codes, weight_scales) = x, quantise(weight)
    return torch._scaled_mm(
        codes, weight_codes.T, scales[:, None], weight_scales[None], out_dtype=torch.bfloat16, use_fast_accum=True
    )


@triton.jit
def _scale(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak.to(tl.float32), SMALLEST_PEAK) / LARGEST


@triton.jit(do_not_specialize=["rows"])
def _quantise(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, columns: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    x, codes = x + row * stride + column, codes + row * columns + column
    front = tl.load(x, (row < rows) & (column < columns), 0.0)  # often all of the row
    peak = tl.max(tl.abs(front), 1, keep_dims=True).to(tl.float32)
    for start in range(COLUMNS, columns, COLUMNS):
        values = tl.load(x + start, (row < rows) & (start + column < columns), 0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(values), 1, keep_dims=True))
    tl.store(scales + row, _scale(peak), row < rows)
    tl.store(codes, front * (1 / _scale(peak)), (row < rows) & (column < columns))
    for start in range(COLUMNS, columns, COLUMNS):
        inside = (row < rows) & (start + column < columns)
        tl.store(codes + start, tl.load(x + start, inside, eviction_policy="evict_first") * (1 / _scale(peak)), inside)


@triton.jit
def _tile(
    x: tl.tensor, index: tl.tensor | None, used: tl.tensor | None, rows: tl.tensor, columns: tl.tensor,
    matrix_stride: tl.tensor, stride: tl.tensor, down: tl.tensor, column: tl.tensor,
) -> tl.tensor:  # fmt: skip
    row = down * HEIGHT + tl.arange(0, HEIGHT)
    exists = row < (rows if used is None else tl.load(used) * HEIGHT)
    if index is not None:
        row = tl.load(index + row, exists, 0)
    x += tl.program_id(1).to(tl.int64) * matrix_stride + row.to(tl.int64)[:, None] * stride
    return tl.load(x + column[None, :], exists[:, None] & (column < columns)[None, :], 0.0)


@triton.jit
def _place(columns: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's place down the matrix, its columns, and those among all the matrices' columns."""
    across = tl.cdiv(columns, WIDTH)
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)
    return tl.program_id(0) // across, column, tl.program_id(1).to(tl.int64) * columns + column


@triton.jit
def _column_peaks(
    peaks: tl.tensor, x: tl.tensor, index: tl.tensor | None, used: tl.tensor | None,
    rows: tl.tensor, columns: tl.tensor, matrix_stride: tl.tensor, stride: tl.tensor,
) -> None:  # fmt: skip
    down, column, channel = _place(columns)
    sizes = tl.zeros([HEIGHT, WIDTH], x.dtype.element_ty)
    for i in tl.static_range(TALL):
        tile = _tile(x, index, used, rows, columns, matrix_stride, stride, TALL * down + i, column)
        sizes = tl.maximum(sizes, tl.abs(tile)).to(sizes.dtype)
    tl.atomic_max(peaks + channel, tl.max(sizes, 0).to(tl.float32), column < columns, sem="relaxed")


@triton.jit
def _transpose(
    codes: tl.tensor, scales: tl.tensor, peaks: tl.tensor,
    x: tl.tensor, index: tl.tensor | None, used: tl.tensor | None,
    rows: tl.tensor, columns: tl.tensor, matrix_stride: tl.tensor, stride: tl.tensor,
) -> None:  # fmt: skip
    down, column, channel = _place(columns)
    scale, row = _scale(tl.load(peaks + channel, column < columns)), down * HEIGHT + tl.arange(0, HEIGHT)[None, :]
    tl.store(scales + channel, scale, (column < columns) & (down == 0))
    tile = _tile(x, index, used, rows, columns, matrix_stride, stride, down, column)
    tl.store(
        codes + channel[:, None] * rows + row, tile.T * (1 / scale)[:, None], (column < columns)[:, None] & (row < rows)
    )
