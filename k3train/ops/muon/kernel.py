"""Muon's elementwise passes and its symmetric products, each as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, STEP = tl.constexpr(2048), tl.constexpr(64)


def advance(direction: Tensor, momentum: Tensor, grad: Tensor, scale: Tensor, beta: float, nesterov: bool) -> None:
    _advance[(triton.cdiv(len(grad), BLOCK),)](direction, momentum, grad, scale, beta, len(grad), nesterov)


def descend(update: Tensor, master: Tensor, weight: Tensor, lr: Tensor, gain: float, decay: float) -> None:
    _descend[(triton.cdiv(len(master), BLOCK),)](weight, master, update, lr, gain, decay, len(master))


def gram(x: Tensor, gain: Tensor | float, shift: Tensor | float) -> Tensor:
    count, rows, depth = x.shape
    out, tile = x.new_empty(count, rows, rows), 128 if -rows % 128 <= rows / 8 else 64
    grid, stages = (count * triton.cdiv(rows, tile) ** 2,), 3 if depth > 256 else 2
    _gram[grid](x, out, gain, shift, rows, depth, *x.stride(), tile, num_stages=stages)
    return out


@triton.jit
def _advance(
    direction: tl.tensor, momentum: tl.tensor, grad: tl.tensor, scale: tl.tensor, beta: float, size: tl.tensor,
    NESTEROV: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(scale) * tl.load(grad + i, i < size)
    m = beta * tl.load(momentum + i, i < size) + g
    tl.store(momentum + i, m, i < size)
    tl.store(direction + i, g + beta * m if NESTEROV else m, i < size)


@triton.jit
def _descend(
    weight: tl.tensor, master: tl.tensor, update: tl.tensor, lr: tl.tensor, gain: float, decay: float, size: tl.tensor
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    w = tl.load(master + i, i < size)
    w -= tl.load(lr) * (gain * tl.load(update + i, i < size).to(tl.float32) + decay * w)
    tl.store(master + i, w, i < size)
    tl.store(weight + i, w, i < size)


@triton.jit
def _of_block(value: tl.tensor, block: tl.tensor) -> tl.tensor:
    return tl.load(value + block) if isinstance(value, tl.tensor) and value.dtype.is_ptr() else value


@triton.jit
def _gram(
    x: tl.tensor, out: tl.tensor, gain: tl.tensor, shift: tl.tensor, rows: tl.tensor, depth: tl.tensor,
    block_stride: tl.tensor, row_stride: tl.tensor, depth_stride: tl.tensor, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies out the tiles on and below the diagonal, and mirrors them."""
    tiles = tl.cdiv(rows, TILE)
    block, down, across = (
        tl.program_id(0) // (tiles * tiles),
        tl.program_id(0) // tiles % tiles,
        tl.program_id(0) % tiles,
    )
    if across > down:
        return
    i, j, k = down * TILE + tl.arange(0, TILE), across * TILE + tl.arange(0, TILE), tl.arange(0, STEP)[None, :]
    x, out = x + block.to(tl.int64) * block_stride + k * depth_stride, out + block.to(tl.int64) * rows * rows
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, depth, STEP):
        left = tl.load(x + i[:, None] * row_stride, (i < rows)[:, None] & (k < depth - start), 0.0)
        right = tl.load(x + j[:, None] * row_stride, (j < rows)[:, None] & (k < depth - start), 0.0)
        total = tl.dot(left, right.T, total)
        x += STEP * depth_stride
    total = _of_block(gain, block) * total + tl.where(i[:, None] == j[None, :], _of_block(shift, block), 0.0)
    total, inside = total.to(out.dtype.element_ty), (i < rows)[:, None] & (j < rows)[None, :]
    tl.store(out + i[:, None] * rows + j[None, :], total, inside)
    if across < down:
        tl.store(out + j[:, None] * rows + i[None, :], total.T, inside.T)
