"""`precision=fp8`: the kernels' large products take E4M3 operands, scaled along the axes that are not summed over.

That is a scale for each token and each output channel; in a weight's gradient, for each channel of either side.
It is a way of running the kernels, and is measured against the exact references.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.dispatch import in_fp8

Quantised = tuple[Tensor, Tensor]  # codes and scales

FROM = 1024  # channels; on narrower dense matrices, quantising costs more than it saves
LARGEST, SMALLEST_PEAK = tl.constexpr(448.0), tl.constexpr(1e-30)
HEIGHT, WIDTH = tl.constexpr(128), tl.constexpr(64)  # of a tile that is transposed
TALL = tl.constexpr(4)  # tiles whose peaks one program finds


def is_large(rows: int, columns: int) -> bool:
    """Whether a matrix repays extra passes over memory, such as transposing both operands of its gradient."""
    return rows * columns >= 1500 * (rows + columns)


def suits(weight: Tensor) -> bool:
    """Whether this dense matrix's product is to run in fp8."""
    return in_fp8() and all(size >= FROM and size % 16 == 0 for size in weight.shape)


def quantise(*parts: Tensor) -> Quantised:
    """Contiguous E4M3 [..., rows, columns] and fp32 scales [..., rows] from a matrix or a stack, transposed or not.

    Several are joined side by side on the way.
    """
    if parts[0].stride(-1) != 1:
        return quantise_columns(*(part.mT for part in parts))
    widths, parts_in_rows = tuple(part.shape[-1] for part in parts), tuple(part.flatten(0, -2) for part in parts)
    codes, scales = _results(parts[0], (*parts[0].shape[:-1], sum(widths)))
    fronts = tuple(min(triton.next_power_of_2(width), 8192) for width in widths)
    height, strides = max(4096 // max(fronts), 1), tuple(part.stride(0) for part in parts_in_rows)
    _quantise[(triton.cdiv(scales.numel(), height),)](
        parts_in_rows, codes, scales, scales.numel(), sum(widths), widths, strides, fronts, height
    )
    return codes, scales


def quantise_columns(*parts: Tensor, index: Tensor | None = None, used: Tensor | None = None) -> Quantised:
    """`quantise` of each `part[..., index, :].mT`. `used` [1] bounds the rows that hold anything, in tiles of 128."""
    *matrices, _, columns = parts[0].shape
    heights = [part.shape[-2] if index is None else len(index) for part in parts]
    codes, scales = _results(parts[0], (*matrices, columns, sum(heights)))
    peaks, across = torch.zeros_like(scales), triton.cdiv(columns, WIDTH.value)
    stacks = [part if matrices else part[None] for part in parts]
    sources = [(x, index, used, rows, columns, *x.stride()[:2]) for x, rows in zip(stacks, heights, strict=True)]
    for source, rows in zip(sources, heights, strict=True):
        _column_peaks[(triton.cdiv(rows, TALL.value * HEIGHT.value) * across, math.prod(matrices))](peaks, *source)
    for source, own in zip(sources, codes.split(heights, -1), strict=True):
        grid = triton.cdiv(own.shape[-1], HEIGHT.value) * across, math.prod(matrices)
        _transpose[grid](own, sum(heights), scales, peaks, *source)
    return codes, scales


def _results(x: Tensor, shape: tuple[int, ...]) -> Quantised:
    return x.new_empty(shape, dtype=torch.float8_e4m3fn), x.new_empty(shape[:-1], dtype=torch.float32)


def product(x: Quantised, weight: Quantised) -> Tensor:
    """x @ weight.T in bf16."""
    (codes, scales), (weight_codes, weight_scales) = x, weight
    return torch._scaled_mm(
        codes, weight_codes.T, scales[:, None], weight_scales[None], out_dtype=torch.bfloat16, use_fast_accum=True
    )


@triton.jit
def _scale(peak: tl.tensor) -> tl.tensor:
    return tl.maximum(peak.to(tl.float32), SMALLEST_PEAK) / LARGEST


@triton.jit(do_not_specialize=["rows"])
def _quantise(
    parts: tl.tuple, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    COLUMNS: tl.constexpr, WIDTHS: tl.constexpr, STRIDES: tl.constexpr, FRONTS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The front of each part, which is often all of it, stays in registers. The rest is read twice."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    peak = tl.zeros([ROWS, 1], tl.float32)
    fronts: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        fronts += (_read(parts[i] + row * STRIDES[i], row < rows, 0, WIDTHS[i], FRONTS[i]),)
    for i in tl.static_range(len(parts)):
        peak = tl.maximum(peak, tl.max(tl.abs(fronts[i]), 1, keep_dims=True))
        for start in range(FRONTS[i], WIDTHS[i], FRONTS[i]):
            values = _read(parts[i] + row * STRIDES[i], row < rows, start, WIDTHS[i], FRONTS[i])
            peak = tl.maximum(peak, tl.max(tl.abs(values), 1, keep_dims=True))
    tl.store(scales + row, _scale(peak), row < rows)
    codes, unit = codes + row * COLUMNS, 1 / _scale(peak)
    for i in tl.static_range(len(parts)):
        _write(codes, fronts[i] * unit, row < rows, 0, WIDTHS[i])
        for start in range(FRONTS[i], WIDTHS[i], FRONTS[i]):
            values = _read(parts[i] + row * STRIDES[i], row < rows, start, WIDTHS[i], FRONTS[i])
            _write(codes, values * unit, row < rows, start, WIDTHS[i])
        codes += WIDTHS[i]


@triton.jit
def _read(x: tl.tensor, live: tl.tensor, start: tl.tensor, END: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    column = start + tl.arange(0, COUNT)[None, :]
    return tl.load(x + column, live & (column < END), 0.0)


@triton.jit
def _write(x: tl.tensor, values: tl.tensor, live: tl.tensor, start: tl.tensor, END: tl.constexpr) -> None:
    column = start + tl.arange(0, values.shape[1])[None, :]
    tl.store(x + column, values, live & (column < END))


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
    codes: tl.tensor, codes_stride: tl.tensor, scales: tl.tensor, peaks: tl.tensor,
    x: tl.tensor, index: tl.tensor | None, used: tl.tensor | None,
    rows: tl.tensor, columns: tl.tensor, matrix_stride: tl.tensor, stride: tl.tensor,
) -> None:  # fmt: skip
    down, column, channel = _place(columns)
    scale, row = _scale(tl.load(peaks + channel, column < columns)), down * HEIGHT + tl.arange(0, HEIGHT)[None, :]
    if down == 0:
        tl.store(scales + channel, scale, column < columns)
    tile = _tile(x, index, used, rows, columns, matrix_stride, stride, down, column)
    inside = (column < columns)[:, None] & (row < rows)
    tl.store(codes + channel[:, None] * codes_stride + row, tile.T * (1 / scale)[:, None], inside)
