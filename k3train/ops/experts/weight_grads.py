"""Adds the gradients of the experts' matrices into their fp32 sums.

A program sums one block of one expert's matrix over a run of that expert's tiles. Runs are cut at about twice the mean
group, or shorter if the card would not be full, so a crowded expert is spread out. Only the sum of an expert that is
cut depends on the order of the programs.

Shapes: T tokens, E experts, R grouped rows, L latent width, N the rows' width.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.card import card
from k3train.ops.experts.access import Blocks, gather, in_blocks, load_block
from k3train.ops.experts.groups import Groups
from k3train.ops.experts.tiles import TILE, Tiling, block_at, tiling_for
from k3train.ops.fp8 import quantise_columns

SHORTEST_CUT = 8  # tiles; a shorter run would spend its time adding its block to memory
LONGEST_IN_FP8 = 64  # tiles; the tensor cores keep only some 14 bits of an fp8 product's sum


def add_outer_products(
    totals: Sequence[Tensor],  # each [E, L, N] fp32, which may be a transposed view
    x: Tensor,  # [T, L]
    rows: Tensor,  # [R, N], zero where the groups are padded
    groups: Groups,
    fp8: bool,
) -> None:
    """For each row, add the outer product of its token's `x` and the row to its expert's total."""
    experts, latent, width = totals[0].shape
    tiling, tiles = tiling_for("outer in fp8" if fp8 else "outer", x.device, width), len(groups.expert_of_tile)
    down, across = triton.cdiv(latent, TILE.value), triton.cdiv(width, tiling.columns)
    runs_to_fill_card = card(x.device).processors // (down * across)
    span = max(SHORTEST_CUT, 2 * triton.cdiv(tiles, max(len(totals) * experts, runs_to_fill_card)))
    span = min(span, LONGEST_IN_FP8) if fp8 else span
    windows = triton.cdiv(tiles, span)
    operands = *_operands(x, rows, groups, tiling, fp8), groups.token_of_row, groups.expert_of_tile
    sizes = experts, latent, width, *totals[0].stride()[1:], tiling.step, tiling.columns, down, across
    for total, edges in groups.by_stack(totals):
        _outer[((experts + windows) * down * across,)](total, *operands, edges, span, *sizes, **tiling.options)


def _operands(x: Tensor, rows: Tensor, groups: Groups, tiling: Tiling, fp8: bool) -> tuple[object, ...]:
    """Both sides and their scales. fp8 products want the summed axis contiguous, so both are then transposed."""
    if not fp8:
        return x, in_blocks(rows, tiling.step, tiling.columns), None, None
    x, x_scales = quantise_columns(x, index=groups.token_of_row, used=groups.edges[-1:])
    rows, row_scales = quantise_columns(rows, used=groups.edges[-1:])
    return in_blocks(x, TILE.value, tiling.step), in_blocks(rows, tiling.columns, tiling.step), x_scales, row_scales


def add_fp8_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left.T @ right, as if whole tiles of tokens all went to one expert. cuBLAS would round to bf16."""
    tiles = len(left) // TILE.value
    index = torch.arange(len(left), dtype=torch.int32, device=left.device)
    edges = tiles * index[:2]
    add_outer_products([total[None]], left, right, Groups(index, index, index, index.new_zeros(tiles), edges), True)


@triton.jit
def _find_run(
    run: tl.tensor, expert_of_tile: tl.tensor, edges: tl.tensor, span: tl.tensor, E: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A run's expert, and its range of tiles, which may be empty.

    Run e is expert e's first. The later runs of all experts need no table: each window of `span` tiles
    holds the start of at most one, and it belongs to the expert of the window's first tile.
    """
    expert, earlier, exists, window = run, 0, run < E, tl.load(edges) + (run - E) * span
    if run >= E and window < tl.load(edges + E):
        expert = tl.load(expert_of_tile + window) % E
        earlier = tl.cdiv(window - tl.load(edges + expert), span)
        exists = earlier > 0
    first = tl.load(edges + expert, exists, 0) + earlier * span
    return expert, first, tl.minimum(first + span, tl.load(edges + expert + 1, exists, 0))


@triton.jit(do_not_specialize=["span"], do_not_specialize_on_alignment=["edges"])
def _outer(
    out: tl.tensor,  # [E, L, N]
    x: "tl.tensor | Blocks",  # [T, L]; in fp8, gathered already and transposed
    rows: "Blocks",  # [R, N]; in fp8, transposed
    x_scales: tl.tensor | None,  # [L]
    row_scales: tl.tensor | None,  # [N]
    token_of_row: tl.tensor,
    expert_of_tile: tl.tensor,
    edges: tl.tensor,
    span: tl.tensor,
    E: tl.constexpr,
    L: tl.constexpr,
    N: tl.constexpr,
    L_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
) -> None:
    expert, first, end = _find_run(tl.program_id(0) // (DOWN * ACROSS), expert_of_tile, edges, span, E)
    if first >= end:
        return
    down, across = block_at(tl.program_id(0) % (DOWN * ACROSS), DOWN, ACROSS)
    total = tl.zeros([TILE, BLOCK_N], tl.float32)
    for row in range(first * TILE, end * TILE, BLOCK_R):
        if x_scales is None:
            left = gather(x, tl.load(token_of_row + row + tl.arange(0, BLOCK_R)), down * TILE, L, TILE.value)
            total = tl.dot(left.T, load_block(rows, [row, across * BLOCK_N]), total)
        else:
            total = tl.dot(load_block(x, [down * TILE, row]), load_block(rows, [across * BLOCK_N, row]).T, total)
    i, j = down * TILE + tl.arange(0, TILE)[:, None], across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    if x_scales is not None:
        total *= tl.load(x_scales + i, i < L) * tl.load(row_scales + j, j < N)
    out += expert.to(tl.int64) * L * N
    tl.atomic_add(out + i * L_STRIDE + j * N_STRIDE, total, (i < L) & (j < N), sem="relaxed")
