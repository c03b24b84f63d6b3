"""Turns each chunk's projections into the operands of the scan. Chunks are independent here.

Shapes: H heads, D channels a head, N chunks, C tokens a chunk.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.card import card
from k3train.ops.fastmath import INTERPRETED
from k3train.ops.kda.chunk import (
    CHUNK,
    MOST_CHANNELS,
    TILE,
    Inputs,
    blocks,
    centring,
    closure,
    decays,
    documents,
    logistic,
    narrow,
    paired,
    reciprocal,
    scale_tile,
    warps,
)
from k3train.ops.kda.convolution import activate


class Operands(NamedTuple):
    """With S a chunk's incoming state, it writes new = solve^T (v - erasers S), outputs queries S + reads^T new, and
    leaves diag(kept) S + writers^T new. Each is zero wherever it would cross from one document to another."""

    queries: Tensor  # [H, N, C, D]: q decayed from the chunk's start
    erasers: Tensor  # [H, N, C, D]: k decayed from the chunk's start
    writers: Tensor  # [H, N, C, D]: k decayed to the chunk's end
    kept: Tensor  # [H, N, D] fp32: the decay across the chunk
    solve: Tensor  # [H, N, C, C]: the inverse of diag(1 / beta) + the decayed products of keys with later keys
    reads: Tensor  # [H, N, C, C]: the decayed products of keys with queries


def prepare(x: Inputs, squares: tuple[Tensor, Tensor] | None = None) -> tuple[Operands, Tensor]:
    """The operands, and a [3, H, N, C, D] tensor with places for q, k and v.

    The forward pass finds only v there. The backward pass brings the `solve` and `reads` it saved, and finds q and k.
    """
    heads, chunks, size = x.sizes
    shape, keys = (heads, chunks, CHUNK.value), min(size, MOST_CHANNELS)
    active = x.empty(3, *shape, size)
    queries, erasers = x.empty(2, *shape, size) if squares else active[:2]
    solve, reads = squares or x.empty(2, *shape, CHUNK.value)
    kept = x.qkv.new_empty(heads, chunks, size, dtype=torch.float32)
    operands = Operands(queries, erasers, x.empty(*shape, size), kept, solve, reads)
    prepare_kernel[(chunks * heads,)](
        x.qkv, x.halo, x.beta, x.taps, x.a_log, x.dt_bias, x.first, x.last, active, kept,
        *(blocks(tensor, columns=keys) for tensor in (x.decay, active, *operands[:3])),
        *(None if squares else blocks(tensor) for tensor in (solve, reads)),
        len(x.qkv), x.beta.stride(0), H=heads, D=size, KEYS=keys, STAGES=3 if card(kept.device).hopper else 1,
        num_warps=warps(kept.device), maxnreg=168 if squares else None,  # few enough for three programs a processor
    )  # fmt: skip
    return operands, active


@triton.jit
def invert(overlaps: tl.tensor, beta: tl.tensor, next_beta: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(diag(1 / beta) + overlaps)^-1 for strictly upper `overlaps`, by doubling the inverted diagonal blocks.

    Each step's blocks are part of the result and so at most 1. A power series' terms would grow when keys are alike.
    """
    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = -overlaps
    inverse = tl.where(i == j, beta, tl.where(i // 2 == j // 2, negated * (beta * next_beta), 0.0))
    negated = narrow(negated, dtype)
    for level in tl.static_range(1, 6):
        diagonal = narrow(inverse, dtype)
        corners = tl.where((j >> level) ^ 1 == i >> level, tl.dot(diagonal, negated), 0.0)
        inverse = tl.dot(narrow(corners, dtype), diagonal, inverse)
    return inverse


@triton.jit
def add_products(
    total: tl.tensor, early_keys: tl.tensor, late_keys: tl.tensor, readers: tl.tensor, early: tl.tensor, late: tl.tensor
) -> tl.tensor:
    """Adds these channels' decayed products. A late reader of an early key decays from one middle to the other."""
    total = tl.dot(late_keys, readers.to(late_keys.dtype), total)
    bridged = scale_tile(scale_tile(readers, 1, early), 1, late)  # in two steps, since early * late may underflow
    return tl.dot(early_keys, bridged.to(early_keys.dtype), total)


@triton.jit(do_not_specialize=["tokens", "beta_stride"], do_not_specialize_on_alignment=["beta"])
def prepare_kernel(
    qkv: tl.tensor,
    halo: tl.tensor,
    beta: tl.tensor,
    taps: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    active: tl.tensor,
    kept: tl.tensor,
    decay: tl.tensor,
    active_blocks: tl.tensor,
    queries: tl.tensor,
    erasers: tl.tensor,
    writers: tl.tensor,
    solve: tl.tensor,  # None, like `reads`, in the backward pass
    reads: tl.tensor,
    tokens: tl.tensor,
    beta_stride: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    HALF: tl.constexpr = active.dtype.element_ty
    RANGED: tl.constexpr = qkv.dtype.element_ty
    head, start, padded = tl.program_id(0) % H, tl.program_id(0) // H * CHUNK, tl.cdiv(tokens, CHUNK) * CHUNK
    row, token = head * padded + start, tl.arange(0, CHUNK)
    ends, heirs, survivors = documents(first, last, start, tokens)
    rate = tl.exp(tl.load(a_log + head).to(tl.float32))
    if solve is not None:
        beta += (start + token[:, None]).to(tl.int64) * beta_stride + head
        logit = tl.load(beta, start + token[:, None] < tokens, 0.0)
        next_logit = tl.load(beta + beta_stride, start + token[:, None] + 1 < tokens, 0.0)
    centre = centring(HALF)
    activate(qkv, halo, taps, first, active, head, start, tokens, H, D, 2 if solve is None else 3)

    # q and k come back through the cache a slice of channels at a time, which is all that the registers hold.
    if not INTERPRETED and tl.target_info.cuda_capability_geq(9):  # its copy engine must see the stores
        tl.inline_asm_elementwise("fence.proxy.async.global;", "=r", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    is_early = token[None, :] < TILE
    qk, kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    for key in tl.range(0, D, KEYS, num_stages=STAGES):
        channel = key + tl.arange(0, KEYS)
        closed, _ = closure(decay.load([start, head * D + key]), rate, tl.load(dt_bias + head * D + channel))
        rise, early, late = decays(closed, tokens - start, centre)
        both = early * late
        tl.store(kept + (row // CHUNK).to(tl.int64) * D + channel[:, None], tl.where(survivors < 0, both * both, 0.0))
        from_start = tl.where(token[None, :] < heirs, tl.where(is_early, early, early * both), 0.0)
        to_end = tl.where(token[None, :] >= survivors, tl.where(is_early, both * late, late), 0.0)

        k = active_blocks.load([H * padded + row, key]).T.to(tl.float32)
        k_fall = k * reciprocal(rise)
        writers.store([row, key], (k_fall * to_end).to(HALF).T)
        early_keys = tl.where(is_early, k_fall, 0.0).to(RANGED).T
        late_keys = tl.where(is_early, 0.0, k_fall).to(RANGED).T
        k_rise = k * rise
        erasers.store([row, key], (k_rise * from_start).to(HALF).T)
        if solve is not None:
            kk = add_products(kk, early_keys, late_keys, k_rise, early, late)
        q_rise = active_blocks.load([row, key]).T.to(tl.float32) * rise
        queries.store([row, key], (q_rise * from_start).to(HALF).T)
        if solve is not None:
            qk = add_products(qk, early_keys, late_keys, q_rise, early, late)

    if solve is not None:
        reads.store([row, 0], narrow(paired(qk, ends, False), HALF))
        strength, next_strength = logistic(logit.to(tl.float32)), logistic(next_logit.to(tl.float32))
        solve.store([row, 0], invert(paired(kk, ends, True), strength, next_strength, HALF).to(HALF))
