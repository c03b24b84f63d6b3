"""Routing as one Triton kernel: scores, top-k, weights and the tally, in one read of the logits.

Shapes: T tokens, E experts, K experts a token.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.router import reference
from k3train.ops.router.reference import Tally

MAX_EXPERTS, MAX_TOP_K = 1024, 32
SCORES, WARPS = 4096, 8  # of one program; with smaller programs, more of them queue to add to `load`
EPSILON = tl.constexpr(reference.EPSILON)
TAKEN = tl.constexpr(-(2**31))  # below the key of any float


def route(logits: Tensor, bias: Tensor, top_k: int, tally: Tally | None = None) -> tuple[Tensor, Tensor]:
    experts = logits.shape[1]
    if experts > MAX_EXPERTS or not 0 < top_k <= min(MAX_TOP_K, experts - 1):
        raise ValueError(
            f"The router's kernel takes up to {MAX_EXPERTS} experts and a smaller top_k of 1 to {MAX_TOP_K}, "
            f"not {top_k} of {experts}."
        )
    return _Route.apply(logits, bias, top_k, tally)


def _launch(kernel: Any, tokens: int, experts: int, top_k: int, *arguments: Any) -> None:
    block_e, block_k = triton.next_power_of_2(experts), triton.next_power_of_2(top_k)
    block_t = SCORES // block_e
    sizes = tokens, experts, top_k, block_t, block_e, block_k
    kernel[(triton.cdiv(tokens, block_t),)](*arguments, *sizes, num_warps=WARPS)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor, top_k: int, tally: Tally | None) -> tuple[Tensor, Tensor]:
        tokens, ctx.experts = logits.shape
        picked, weights = logits.new_empty(tokens, top_k), logits.new_empty(tokens, top_k)
        chosen = torch.empty_like(picked, dtype=torch.int32)
        counters = (*tally, tally.histogram.shape[1]) if tally else (None,) * 4
        _launch(_forward, *logits.shape, top_k, logits, *logits.stride(), bias, picked, weights, chosen, *counters)
        ctx.save_for_backward(picked, chosen)
        ctx.set_materialize_grads(False)
        return weights, chosen

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, _: None) -> tuple[Tensor, None, None, None]:
        picked, chosen = ctx.saved_tensors
        d_logits = picked.new_empty(len(picked), ctx.experts)
        _launch(_backward, *d_logits.shape, chosen.shape[1], picked, chosen, d_weights.contiguous(), d_logits)
        return d_logits, None, None, None


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an integer key of the same order, and back. A warp reduces integers in one step."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    logits: tl.tensor,  # [T, E]
    TOKEN_STRIDE: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    bias: tl.tensor,  # [E]
    picked: tl.tensor,  # [T, K]: the chosen experts' scores
    weights: tl.tensor,  # [T, K]
    chosen: tl.tensor,  # [T, K]
    histogram: tl.tensor | None,  # [E, BINS]
    load: tl.tensor,  # [E]
    real: tl.tensor,  # [T]
    BINS: tl.constexpr,
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert, slot = tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_K)[None, :]
    exists = expert < E
    logits += token * TOKEN_STRIDE
    scores = tl.sigmoid(tl.load(logits + expert[None, :] * EXPERT_STRIDE, (token < tokens) & exists[None, :], 0.0))
    biases = tl.load(bias + expert, exists, tl.load(bias)).to(tl.float32)
    biased = scores + biases[None, :]
    biased = tl.where(biased == biased, biased, float("inf"))  # NaN ranks first, whatever its sign bit
    keys = tl.where(exists[None, :], _flip(biased.to(tl.int32, bitcast=True)), TAKEN)

    winners = tl.zeros([BLOCK_T, BLOCK_K], tl.int32)
    for k in range(K):
        winner = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], expert[None, :], BLOCK_E), 1)[:, None]
        winners = tl.where(slot == k, winner, winners)
        keys = tl.where(expert[None, :] == winner, TAKEN, keys)

    pair, is_pair = token * K + slot, (token < tokens) & (slot < K)
    top = tl.sigmoid(tl.load(logits + winners * EXPERT_STRIDE, is_pair, float("-inf")))
    tl.store(chosen + pair, winners, is_pair)
    tl.store(picked + pair, top, is_pair)
    tl.store(weights + pair, top / (tl.sum(top, 1)[:, None] + EPSILON), is_pair)

    if histogram is not None:
        counted = tl.load(real + token, token < tokens, False) & exists[None, :]
        tl.atomic_add(load + expert, tl.sum((counted & (keys == TAKEN)).to(tl.int32), 0), exists, sem="relaxed")
        rho = _flip(tl.max(keys, 1)).to(tl.float32, bitcast=True)[:, None] - scores
        lo, hi = tl.min(biases) - 1, tl.max(biases) + 1
        index = tl.minimum(tl.maximum(((rho - lo) * (BINS / (hi - lo))).to(tl.int32), 0), BINS - 1)
        tl.atomic_add(histogram + expert[None, :] * BINS + index, 1, counted, sem="relaxed")


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    picked: tl.tensor,  # [T, K]
    chosen: tl.tensor,  # [T, K]
    d_weights: tl.tensor,  # [T, K]
    d_logits: tl.tensor,  # [T, E]
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    expert, slot = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_K)[None, :]
    pair, is_pair = token * K + slot, (token < tokens) & (slot < K)
    top, d_weight = tl.load(picked + pair, is_pair, 0.0), tl.load(d_weights + pair, is_pair, 0.0)
    weight = top / (tl.sum(top, 1)[:, None] + EPSILON)
    d_top = weight * (1 - top) * (d_weight - tl.sum(d_weight * weight, 1)[:, None])
    tl.store(d_logits + token * E + expert, 0.0, (token < tokens) & (expert < E))
    tl.debug_barrier()  # other threads wrote the zeros that the next line overwrites
    tl.store(d_logits + token * E + tl.load(chosen + pair, is_pair), d_top, is_pair)
