"""Multiplies each tile of grouped rows by its expert's matrix, with the gather and SiTU folded in.

Shapes: T tokens, E experts, R grouped rows, L latent width, W an expert's hidden width. A product sums over D and has
N columns. The experts' matrices come in one or more stacks of E. With `fp8`, both operands are quantised first and
their scales multiply the sum; otherwise the scales are None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.card import card
from k3train.ops.experts.access import Blocks, gather, in_blocks, load_block, store_block
from k3train.ops.experts.groups import Groups
from k3train.ops.experts.tiles import TILE, Tiling, block_at, tiling_for
from k3train.ops.fp8 import quantise
from k3train.ops.gates.situ import situ
from k3train.ops.mx import Format
from k3train.ops.mx.kernel import round_tile


def activate(
    x: Tensor,  # [T, L]
    gate_ups: Sequence[Tensor],  # each [E, 2W, L]
    groups: Groups,
    caps: tuple[float, float],
    fp8: bool,
) -> tuple[Tensor, Tensor]:  # the pre-activations [R, 2W] and their SiTU [R, W]
    latent, width = x.shape[1], gate_ups[0].shape[1] // 2
    tiling = tiling_for("activate", x.device, width, latent, fp8)
    both, hidden = x.new_empty(groups.rows, 2 * width), x.new_empty(groups.rows, width)
    outputs = [in_blocks(out, TILE.value, tiling.columns) for out in (*both.chunk(2, 1), hidden)]
    left, launch = _operand(x, fp8), _launcher(_activate, tiling, groups, latent, width)
    for gate_up, edges in groups.by_stack(gate_ups):
        matrices, scales = _operand(gate_up.view(-1, width, latent), fp8)
        right = in_blocks(matrices, 2, tiling.columns, tiling.step), scales
        launch(edges, *left, groups.token_of_row, *right, *outputs, caps)
    return both, hidden


def multiply(
    rows: Tensor,  # [R, D]
    stacks: Sequence[Tensor],  # each [E, D, N], which may be a transposed view
    groups: Groups,
    fp8: bool,
) -> Tensor:  # [R, N]
    _, depth, width = stacks[0].shape
    tiling = tiling_for("multiply", rows.device, width, depth, fp8)
    out = rows.new_empty(groups.rows, width)
    rows, scales = _operand(rows, fp8)
    left, stored = in_blocks(rows, TILE.value, tiling.step), in_blocks(out, TILE.value, max(64, tiling.columns // 2))
    launch = _launcher(_multiply, tiling, groups, depth, width)
    for stack, edges in groups.by_stack(stacks):
        launch(edges, left, scales, *_right_operand(stack, tiling, fp8), stored)
    return out


def activate_backward(
    d_out: Tensor,  # [T, L]
    downs: Sequence[Tensor],  # each [E, L, W]
    both: Tensor,  # [R, 2W]
    groups: Groups,
    caps: tuple[float, float],
    fp8: bool,
    rounded_to: Format | None,  # SiTU's output
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `both`, SiTU's output times each row's weight [R, W], and that weight's gradient [R]."""
    _, latent, width = downs[0].shape
    tiling = tiling_for("activate_backward", both.device, width, latent, fp8)
    d_both, hidden = torch.empty_like(both), both.new_empty(groups.rows, width)
    d_weight = groups.weight_of_row.new_empty(triton.cdiv(width, tiling.columns), groups.rows)
    streamed = 16 * 32 * tiling.warps // tiling.columns  # the rows that give each thread 16 elements
    left, launch = _operand(d_out, fp8), _launcher(_activate_backward, tiling, groups, latent, width)
    for down, edges in groups.by_stack(downs):
        inputs = *left, groups.token_of_row, groups.weight_of_row, *_right_operand(down, tiling, fp8), both
        launch(edges, *inputs, d_both, hidden, d_weight, groups.rows, caps, rounded_to and tuple(rounded_to), streamed)
    return d_both, hidden, d_weight.sum(0)


def _operand(x: Tensor, fp8: bool) -> tuple[Tensor, Tensor | None]:
    return quantise(x) if fp8 else (x, None)


def _right_operand(stack: Tensor, tiling: Tiling, fp8: bool) -> tuple[Blocks, Tensor | None, bool]:
    """Blocks of [E, D, N], its columns' scales, and whether it lies transposed in memory, as fp8 products require."""
    transpose, scales = _operand(stack.mT, fp8)
    if transpose.stride(2) == 1:
        return in_blocks(transpose, 1, tiling.columns, tiling.step), scales, True
    return in_blocks(stack, 1, tiling.step, tiling.columns), scales, False


def _launcher(kernel: Any, tiling: Tiling, groups: Groups, depth: int, width: int) -> Callable[..., None]:
    """Runs a product over the tiles between some edges. It supplies the arguments that all three kernels end with."""
    across = triton.cdiv(width, tiling.columns)
    programs = tiling.resident * card(groups.edges.device).processors or len(groups.expert_of_tile) * across
    sizes = depth, width, tiling.step, tiling.columns, across, tiling.resident > 0

    def launch(edges: Tensor, *arguments: Any) -> None:
        kernel[(programs,)](*arguments, groups.expert_of_tile, edges, len(edges) - 1, *sizes, **tiling.options)

    return launch


@triton.jit
def _tiles(edges: tl.tensor, E: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first tile of these experts, and how many they have."""
    first = tl.load(edges)
    return first, tl.load(edges + E) - first


@triton.jit
def _right_block(
    matrices: "Blocks", expert: tl.tensor, start: tl.tensor, column: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    block = load_block(matrices, [expert, column, start] if TRANSPOSED else [expert, start, column])
    block = block.reshape(block.shape[1], block.shape[2])
    return block.T if TRANSPOSED else block


@triton.jit
def _rescaled(
    total: tl.tensor,
    row_scales: tl.tensor | None,
    row: tl.tensor,  # of the left operand, for each row of the block
    column_scales: tl.tensor | None,  # [matrices, N]
    matrix: tl.tensor,
    first_column: tl.tensor,
    N: tl.constexpr,
) -> tl.tensor:
    if row_scales is not None:
        column = first_column + tl.arange(0, total.shape[1])[None, :]
        total *= tl.load(row_scales + row)[:, None] * tl.load(column_scales + matrix * N + column, column < N, 0.0)
    return total


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The left and right columns. A thread holds its share of both, so nothing moves."""
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _situ_in_order(gate: tl.tensor, up: tl.tensor, CAPS: tl.constexpr, always: tl.tensor) -> tl.tensor:
    """SiTU behind a branch that the compiler cannot tell is always taken, so that it stays where it is written."""
    value = tl.zeros_like(gate)
    if always:
        value = situ(gate, up, CAPS)[0]
    return value


@triton.jit(do_not_specialize_on_alignment=["edges"])
def _activate(
    x: tl.tensor,  # [T, D]
    row_scales: tl.tensor | None,
    token_of_row: tl.tensor,
    gate_up: "Blocks",  # [2E, N, D]
    column_scales: tl.tensor | None,
    gates: "Blocks",  # [R, N]
    ups: "Blocks",  # [R, N]
    hidden: "Blocks",  # [R, N]
    CAPS: tl.constexpr,
    expert_of_tile: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACROSS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    first, tiles = _tiles(edges, E)
    for block in tl.range(tl.program_id(0), tiles * ACROSS, tl.num_programs(0), flatten=RESIDENT):
        tile, strip = block_at(block, tiles, ACROSS)
        row, column, expert = (first + tile) * TILE, strip * BLOCK_N, tl.load(expert_of_tile + first + tile) % E
        token = tl.load(token_of_row + row + tl.arange(0, TILE))
        total = tl.zeros([TILE, 2 * BLOCK_N], tl.float32)
        for start in range(0, D, BLOCK_D):
            matrix = load_block(gate_up, [2 * expert, column, start]).reshape(2 * BLOCK_N, BLOCK_D)
            total = tl.dot(gather(x, token, start, D, BLOCK_D), matrix.T, total)
        gate, up = _halves(total)
        gate = _rescaled(gate, row_scales, token, column_scales, 2 * expert, column, N)
        up = _rescaled(up, row_scales, token, column_scales, 2 * expert + 1, column, N)
        gate_halves, up_halves = _halves(gate), _halves(up)
        # The three stores share one staging buffer. Half of SiTU runs while each of the first two drains.
        store_block(gates, [row, column], gate)
        left = _situ_in_order(gate_halves[0], up_halves[0], CAPS, first >= 0)
        store_block(ups, [row, column], up)
        right = _situ_in_order(gate_halves[1], up_halves[1], CAPS, tiles >= 0)
        store_block(hidden, [row, column], tl.join(left, right).permute(0, 2, 1).reshape(TILE, BLOCK_N))


@triton.jit(do_not_specialize_on_alignment=["edges"])
def _multiply(
    rows: "Blocks",  # [R, D]
    row_scales: tl.tensor | None,
    matrices: "Blocks",  # [E, D, N], or [E, N, D] if TRANSPOSED
    column_scales: tl.tensor | None,
    TRANSPOSED: tl.constexpr,
    out: "Blocks",  # [R, N]
    expert_of_tile: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACROSS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    first, tiles = _tiles(edges, E)
    for block in tl.range(tl.program_id(0), tiles * ACROSS, tl.num_programs(0), flatten=RESIDENT):
        tile, strip = block_at(block, tiles, ACROSS)
        row, column, expert = (first + tile) * TILE, strip * BLOCK_N, tl.load(expert_of_tile + first + tile) % E
        total = tl.zeros([TILE, BLOCK_N], tl.float32)
        for start in range(0, D, BLOCK_D):
            matrix = _right_block(matrices, expert, start, column, TRANSPOSED)
            total = tl.dot(load_block(rows, [row, start]), matrix, total)
        total = _rescaled(total, row_scales, row + tl.arange(0, TILE), column_scales, expert, column, N)
        if out.block_shape[1] == BLOCK_N:
            store_block(out, [row, column], total)
        else:  # staging half at a time leaves shared memory for one more stage of operands
            left, right = _halves(total)
            store_block(out, [row, column], left)
            store_block(out, [row, column + BLOCK_N // 2], right)


@triton.jit(do_not_specialize_on_alignment=["edges"])
def _activate_backward(
    d_out: tl.tensor,  # [T, D]
    row_scales: tl.tensor | None,
    token_of_row: tl.tensor,
    weight_of_row: tl.tensor,
    down: "Blocks",  # [E, D, N], or [E, N, D] if TRANSPOSED
    column_scales: tl.tensor | None,
    TRANSPOSED: tl.constexpr,
    both: tl.tensor,  # [R, 2N]
    d_both: tl.tensor,  # [R, 2N]
    hidden: tl.tensor,  # [R, N]
    d_weight: tl.tensor,  # [ACROSS, R]: each strip of columns has its own part of the sum
    all_rows: tl.tensor,
    CAPS: tl.constexpr,
    ROUNDED_TO: tl.constexpr,
    STREAMED: tl.constexpr,  # the rows that one step of the last loop takes
    expert_of_tile: tl.tensor,
    edges: tl.tensor,
    E: tl.constexpr,
    D: tl.constexpr,
    N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACROSS: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    tl.static_assert(not RESIDENT)
    first, tiles = _tiles(edges, E)
    if tl.program_id(0) >= tiles * ACROSS:
        return
    tile, strip = block_at(tl.program_id(0), tiles, ACROSS)
    top, expert = (first + tile).to(tl.int64) * TILE, tl.load(expert_of_tile + first + tile) % E
    token = tl.load(token_of_row + top + tl.arange(0, TILE))
    total = tl.zeros([TILE, BLOCK_N], tl.float32)
    for start in range(0, D, BLOCK_D):
        matrix = _right_block(down, expert, start, strip * BLOCK_N, TRANSPOSED)
        total = tl.dot(gather(d_out, token, start, D, BLOCK_D), matrix, total)
    total = _rescaled(total, row_scales, token, column_scales, expert, strip * BLOCK_N, N)

    # The rest is bound by memory. Parking the product in `hidden`, where it stays in L2, frees the registers and lets a
    # pipelined loop stream through the block.
    column = strip * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (column < N) | (N % BLOCK_N == 0)
    tl.store(hidden + (top + tl.arange(0, TILE)[:, None]) * N + column, total, inside)
    tl.debug_barrier()
    for offset in tl.range(0, TILE, STREAMED, num_stages=5):
        row = top + offset + tl.arange(0, STREAMED)[:, None]
        weight = tl.load(weight_of_row + row)
        d_weighted = tl.load(hidden + row * N + column, inside, 0.0).to(tl.float32)
        gate = tl.load(both + row * 2 * N + column, inside, 0.0).to(tl.float32)
        up = tl.load(both + row * 2 * N + N + column, inside, 0.0).to(tl.float32)
        value, by_gate, by_up = situ(gate, up, CAPS)
        if ROUNDED_TO is not None:
            value = round_tile(value, ROUNDED_TO)
        tl.store(hidden + row * N + column, weight * value, inside)
        tl.store(d_both + row * 2 * N + column, weight * d_weighted * by_gate, inside)
        tl.store(d_both + row * 2 * N + N + column, weight * d_weighted * by_up, inside)
        tl.store(d_weight + strip.to(tl.int64) * all_rows + row, tl.sum(d_weighted * value, 1)[:, None])
