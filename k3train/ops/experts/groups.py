"""Takes token-expert pairs to rows grouped by expert, and sums rows back into tokens.

The grouping is a stable counting sort. Each group is padded to whole tiles, so a tile of rows has one expert, and the
row count is a bound that holds for any routing.

Shapes: T tokens, K experts a token, E experts, R rows, L the rows' width, C chunks of pairs.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.experts.tiles import TILE

CHUNK, WARP = tl.constexpr(256), tl.constexpr(32)  # one warp sorts a chunk of pairs, so it never waits at a barrier
THREADS = tl.constexpr(128)  # of a program that sums rows


class Groups(NamedTuple):
    """Padding repeats a token of its group at weight 0, so gathers need no mask. Tiles past `edges[-1]` are unused."""

    row_of_pair: Tensor  # [T, K] int32: -1 where there is no pair
    token_of_row: Tensor  # [R] int32
    weight_of_row: Tensor  # [R] fp32
    expert_of_tile: Tensor  # [R / TILE] int32
    edges: Tensor  # [E + 1] int32: expert e has the tiles from edges[e] up to edges[e + 1]

    @property
    def rows(self) -> int:
        return len(self.token_of_row)

    def by_stack(self, stacks: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each of several equal stacks of matrices, which together hold the experts in order, with its own edges."""
        for i, stack in enumerate(stacks):
            yield stack, self.edges[i * len(stack) : (i + 1) * len(stack) + 1]


def group_pairs(
    chosen: Tensor,  # [T, K] int32: an expert, or -1 for no pair
    weights: Tensor,  # [T, K] fp32
    experts: int,
    most_pairs: int,  # a bound on the entries of `chosen` that are not -1
) -> Groups:
    pairs, block_e, new = chosen.numel(), max(WARP.value, triton.next_power_of_2(experts)), chosen.new_empty
    tiles, chunks = triton.cdiv(most_pairs, TILE.value) + experts, max(1, triton.cdiv(pairs, CHUNK.value))
    rows, counts = tiles * TILE.value, new(block_e * chunks)
    groups = Groups(new(chosen.shape), new(rows), weights.new_empty(rows), new(tiles), new(experts + 1))
    _count[(chunks,)](chosen, counts, pairs, block_e, num_warps=1)
    running = counts.cumsum(0, dtype=torch.int32)
    _place[(chunks,)](chosen, weights, running, *groups, pairs, chosen.shape[1], experts, block_e, num_warps=1)
    _pad[(experts,)](running, groups.token_of_row, groups.weight_of_row, groups.edges, chunks)
    return groups


def sum_rows(
    rows: Tensor,  # [R, L]
    row_of_pair: Tensor,  # [T, K]
    weights: Tensor | None = None,  # [T, K] fp32
) -> Tensor:  # [T, L]
    """Each token's sum over its rows, taken in fp32 and in the order of its choices."""
    (tokens, top_k), width = row_of_pair.shape, rows.shape[1]
    out, vector = rows.new_empty(tokens, width), math.gcd(width, 8)
    programs = triton.cdiv(out.numel(), THREADS.value * vector)
    _sum[(programs,)](rows, row_of_pair, weights, out, tokens, top_k, width, vector)
    return out


@triton.jit(do_not_specialize=["pairs"])
def _count(
    chosen: tl.tensor,  # [T * K]
    counts: tl.tensor,  # [BLOCK_E, C]
    pairs: tl.tensor,
    BLOCK_E: tl.constexpr,
) -> None:
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    pair = chunk * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(chosen + pair, pair < pairs, -1)
    tl.store(counts + tl.arange(0, BLOCK_E) * chunks + chunk, tl.histogram(expert, BLOCK_E, expert >= 0))


@triton.jit
def _pairs_before(running: tl.tensor, expert: tl.tensor, chunk: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """An expert's pairs in the chunks before this one. `running` is the cumulative sum of the flattened counts."""
    base = expert * chunks - 1
    return tl.load(running + base + chunk, base + chunk >= 0, 0) - tl.load(running + base, base >= 0, 0)


@triton.jit(do_not_specialize=["pairs"])
def _place(
    chosen: tl.tensor,  # [T * K]
    weights: tl.tensor,  # [T * K]
    running: tl.tensor,  # [BLOCK_E * C]
    row_of_pair: tl.tensor,
    token_of_row: tl.tensor,
    weight_of_row: tl.tensor,
    expert_of_tile: tl.tensor,
    edges: tl.tensor,
    pairs: tl.tensor,
    K: tl.constexpr,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    chunk, chunks = tl.program_id(0), tl.num_programs(0)
    experts, lane = tl.arange(0, BLOCK_E), tl.arange(0, WARP)
    tiles = tl.cdiv(_pairs_before(running, experts, chunks, chunks), TILE)
    first_tile = tl.cumsum(tiles) - tiles
    if chunk == 0:
        tl.store(edges + experts, first_tile, experts < E)
        tl.store(edges + E, tl.sum(tiles))
    next_row = first_tile * TILE + _pairs_before(running, experts, chunk, chunks)
    for start in tl.range(0, CHUNK, WARP, num_stages=3):
        pair = chunk * CHUNK + start + lane
        expert, weight = tl.load(chosen + pair, pair < pairs, -1), tl.load(weights + pair, pair < pairs)
        present = expert >= 0
        ahead = (expert[:, None] == expert[None, :]) & (lane[None, :] < lane[:, None])
        row = tl.gather(next_row, tl.maximum(expert, 0), 0) + tl.sum(ahead.to(tl.int32), 1)
        tl.store(row_of_pair + pair, tl.where(present, row, -1), pair < pairs)
        tl.store(token_of_row + row, pair // K, present)
        tl.store(weight_of_row + row, weight, present)
        tl.store(expert_of_tile + row // TILE, expert, present & (row % TILE == 0))
        next_row += tl.histogram(expert, BLOCK_E, present)


@triton.jit(do_not_specialize=["chunks"])
def _pad(
    running: tl.tensor, token_of_row: tl.tensor, weight_of_row: tl.tensor, edges: tl.tensor, chunks: tl.tensor
) -> None:
    expert, lane = tl.program_id(0), tl.arange(0, TILE)
    filled = _pairs_before(running, expert, chunks, chunks) % TILE
    if filled > 0:
        top = (tl.load(edges + expert + 1) - 1) * TILE
        tl.store(token_of_row + top + lane, tl.load(token_of_row + top), lane >= filled)
        tl.store(weight_of_row + top + lane, 0.0, lane >= filled)


@triton.jit(do_not_specialize=["tokens"])
def _sum(
    rows: tl.tensor,  # [R, L]
    row_of_pair: tl.tensor,  # [T, K]
    weights: tl.tensor | None,  # [T, K]
    out: tl.tensor,  # [T, L]
    tokens: tl.tensor,
    K: tl.constexpr,
    L: tl.constexpr,
    VECTOR: tl.constexpr,  # the neighbouring columns that one thread sums
) -> None:
    index = tl.program_id(0).to(tl.int64) * THREADS + tl.arange(0, THREADS)[:, None]
    token, column = index // (L // VECTOR), index % (L // VECTOR) * VECTOR + tl.arange(0, VECTOR)[None, :]
    total = tl.zeros([THREADS, VECTOR], tl.float32)
    for k in tl.static_range(K):
        row = tl.load(row_of_pair + token * K + k, token < tokens, -1)
        term = tl.load(rows + row.to(tl.int64) * L + column, row >= 0, 0.0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * K + k, row >= 0, 0.0)
        total += term
    tl.store(out + token * L + column, total, token < tokens)
