"""The planner on Triton kernels: the reference's plan exactly, made without the host reading anything.

Shapes: R ranks, S tokens a rank, K experts a token, E experts, H experts at home on a rank, C chunks of pairs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.parallel.experts.planner import Gather, Plan

CHUNK = tl.constexpr(256)


def plan(chosen: Tensor, experts: int, rank: int, gather: Gather, balanced: bool) -> Plan:
    chosen, new, padded = chosen.contiguous(), chosen.new_empty, triton.next_power_of_2
    chunks = max(1, triton.cdiv(chosen.numel(), CHUNK.value))
    counts = new(experts, chunks)
    _count[(chunks,)](chosen, counts, chosen.numel(), experts, max(32, padded(experts)))
    by_chunk = counts.cumsum(1, dtype=torch.int32)
    by_rank = gather(by_chunk[:, -1]).cumsum(0, dtype=torch.int32)

    ranks, held = len(by_rank), experts // len(by_rank)
    shares, ends, seat_of = new(experts, ranks), new(experts, ranks), new(experts, ranks)
    tokens, loans = chosen.new_zeros(ranks, len(chosen), dtype=torch.bool), new(ranks, held, dtype=torch.bool)
    sizes = ranks, held, padded(ranks), padded(held)
    _share[(ranks,)](by_rank, shares, ends, seat_of, loans, rank, balanced, *sizes, num_warps=1)
    seats, tables, bits = torch.empty_like(chosen), (by_chunk, by_rank, ends, seat_of), (ranks - 1).bit_length()
    _seat[(chunks,)](chosen, *tables, seats, tokens, rank, *chosen.shape, experts, ranks, bits, num_warps=8)
    return Plan(shares, seats, tokens, loans)


@triton.jit(do_not_specialize=["pairs"])
def _count(
    chosen: tl.tensor,  # [S * K]
    counts: tl.tensor,  # [E, C]
    pairs: tl.tensor,
    E: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    pair, bins = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK), tl.arange(0, BLOCK_E)
    found = tl.histogram(tl.load(chosen + pair, pair < pairs, 0), BLOCK_E, pair < pairs)
    tl.store(counts + bins * tl.num_programs(0) + tl.program_id(0), found, bins < E)


@triton.jit(do_not_specialize=["rank"])
def _share(
    by_rank: tl.tensor,  # [R, E]: each expert's pairs from the ranks up to this one
    shares: tl.tensor,  # [E, R]
    ends: tl.tensor,  # [E, R]: where in an expert's queue a rank's share ends
    seat_of: tl.tensor,  # [E, R]
    loans: tl.tensor,  # [R, H]
    rank: tl.tensor,
    BALANCED: tl.constexpr,
    R: tl.constexpr,
    H: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """One warp shares out one rank's experts. Each works out all the quotas, which is quicker than passing them on."""
    home, ranks, own = tl.program_id(0), tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_H)
    totals, inside = by_rank + (R - 1) * R * H, (own[:, None] < H) & (ranks[None, :] < R)
    left, lent = tl.load(totals + home * H + own, own < H, 0), tl.zeros([BLOCK_H, BLOCK_R], tl.int32)
    if BALANCED:
        load = tl.sum(tl.load(totals + ranks[None, :] * H + own[:, None], inside, 0), 0)
        surplus, owed = tl.where(ranks < R, load - tl.sum(load) // R, 0), tl.zeros([BLOCK_R], tl.int32)
        while tl.max(surplus) > 0:
            deficit = -tl.min(surplus)
            donor, borrower = _first(surplus, tl.max(surplus)), _first(surplus, -deficit)
            owed = tl.where((ranks == borrower) & (donor == home), deficit, owed)
            surplus = tl.where(ranks == borrower, 0, tl.where(ranks == donor, surplus - deficit, surplus))
        pairs = tl.minimum(tl.max(owed), tl.max(left))
        while pairs > 0:
            taker, expert = ranks == _first(owed, tl.max(owed)), own == _first(left, tl.max(left))
            lent = tl.where(expert[:, None] & taker[None, :], pairs, lent)
            owed, left = owed - tl.where(taker, pairs, 0), left - tl.where(expert, pairs, 0)
            pairs = tl.minimum(tl.max(owed), tl.max(left))

    at_home, cell = ranks[None, :] == home, (home * H + own[:, None]) * R + ranks[None, :]
    share = tl.where(at_home, left[:, None], lent)
    seat = tl.where(at_home, own[:, None], H + tl.cumsum((lent > 0).to(tl.int32), 0) - 1)
    tl.store(shares + cell, share, inside)
    tl.store(ends + cell, tl.cumsum(share, 1), inside)
    tl.store(seat_of + cell, ranks[None, :] * 2 * H + seat, inside)
    tl.store(loans + ranks[None, :] * H + own[:, None], lent > 0, inside & (home == rank))


@triton.jit
def _first(values: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The lowest index of a value. A warp takes an integer minimum in one instruction, and an argmax in many."""
    return tl.min(tl.where(values == wanted, tl.arange(0, values.shape[0]), values.shape[0]))


@triton.jit(do_not_specialize=["rank", "S"])
def _seat(
    chosen: tl.tensor,  # [S * K]
    by_chunk: tl.tensor,  # [E, C]: each expert's pairs in this rank's chunks up to this one
    by_rank: tl.tensor,  # [R, E]
    ends: tl.tensor,  # [E, R]
    seat_of: tl.tensor,  # [E, R]
    seats: tl.tensor,  # [S * K]
    tokens: tl.tensor,  # [R, S]
    rank: tl.tensor,
    S: tl.tensor,
    K: tl.constexpr,
    E: tl.constexpr,
    R: tl.constexpr,
    RANK_BITS: tl.constexpr,
) -> None:
    chunk, chunks, lane = tl.program_id(0), tl.num_programs(0), tl.arange(0, CHUNK)
    pair = chunk * CHUNK + lane
    real = pair < S * K
    expert = tl.load(chosen + pair, real, -1)
    # A pair's number in its expert's queue, counted back from the end of this rank's part of that queue.
    behind = tl.sum(((expert[:, None] == expert[None, :]) & (lane[:, None] > lane[None, :])).to(tl.int32), 0)
    counted = by_chunk + expert * chunks
    behind += tl.load(counted + chunks - 1, real, 0) - tl.load(counted + chunk, real, 0)
    number = tl.load(by_rank + rank * E + expert, real, 0) - 1 - behind

    server = tl.zeros([CHUNK], tl.int32)
    for bit in tl.static_range(RANK_BITS - 1, -1, -1):  # bisect for the first share that ends past that number
        further = server + (1 << bit)
        exists = real & (further < R)
        server = tl.where(exists & (tl.load(ends + expert * R + further - 1, exists, 0) <= number), further, server)
    tl.store(seats + pair, tl.load(seat_of + expert * R + server, real), real)
    tl.store(tokens + server * S + pair // K, True, real)
