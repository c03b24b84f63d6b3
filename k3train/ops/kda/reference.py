"""Kimi Delta Attention in plain torch, a chunk of tokens at a time.

For each head, with a state S (key x value) that is zero where a document starts:

    S <- diag(exp(g_t)) S;    S <- S + beta_t k_t (v_t - S^T k_t)^T;    o_t = S^T q_t

Chunks lie on a fixed grid, and masks keep documents apart inside them.

Shapes: T tokens, H heads, D channels a head, R independent rows, N chunks a row, C tokens a chunk.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3train.ops.precision import widen

TAPS = 4
GATE_FLOOR = -5.0  # the lowest log-decay of one token
L2_EPS = 1e-6
CHUNK = 32  # the log-decay from a chunk's middle to either end stays within 80, and exp(80) fits fp32

# Joins the shards of a row under context parallelism. It takes (transition, offset, reverse), each matrix [H, D, D].
# Forward calls it once with (M, Z, False), where outgoing = M @ incoming + Z, and gets the incoming state. Backward
# calls it once with (M^T, the incoming state's gradient through this shard's own outputs, True), and gets the gradient
# that later shards give the outgoing state.
StateScan = Callable[[Tensor, Tensor, bool], Tensor]


class KdaWeights(NamedTuple):
    conv: Tensor  # [3*H*D, TAPS]: q, k and v channels in that order; the last tap multiplies the current token
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H*D]
    gain: Tensor  # [D], the output norm's


def kda(
    qkv: Tensor,  # [T, 3*H*D] projections before the convolution: all q, then all k, then all v
    decay: Tensor,  # [T, H*D] decay logits, before dt_bias
    beta: Tensor,  # [T, H] write-strength logits
    gate: Tensor,  # [T, H*D] output-gate logits
    weights: KdaWeights,
    first: Tensor,  # [T] int32: where each token's document starts; negative if before this tensor
    row: int,  # a promise, for scheduling: a document starts at every positive multiple of `row`
    eps: float,
    state: Tensor | StateScan | None = None,  # [H, D, D] fp32: incoming, seen by tokens whose `first` is negative
    halo: Tensor | None = None,  # [TAPS - 1, 3*H*D]: the rows of `qkv` before token 0
) -> tuple[Tensor, Tensor]:
    """The gated, normalised output [T, H*D] and the outgoing state [H, D, D]."""
    conv, a_log, dt_bias, gain = map(widen, weights)
    heads = len(a_log), len(gain)
    q, k, v = F.silu(convolve(widen(qkv), conv, first, halo)).unflatten(1, (3, *heads)).unbind(1)
    q = q * (torch.rsqrt(q.square().sum(-1, keepdim=True) + L2_EPS) * len(gain) ** -0.5)
    k = k * torch.rsqrt(k.square().sum(-1, keepdim=True) + L2_EPS)
    g = GATE_FLOOR * torch.sigmoid(a_log.exp()[:, None] * (decay + dt_bias).unflatten(1, heads))
    state = v.new_zeros(*heads, len(gain)) if state is None else state
    o, state = delta_rule(q, k, v, g, widen(beta).sigmoid(), first, row, state)
    y = F.rms_norm(o, gain.shape, gain, eps).flatten(1) * widen(gate).sigmoid()
    return y.to(qkv.dtype), state


def convolve(x: Tensor, conv: Tensor, first: Tensor, halo: Tensor | None) -> Tensor:
    """Causal depthwise convolution of [T, width] that reaches no further back than each token's document."""
    rows = torch.cat([x.new_zeros(TAPS - 1, x.shape[1]) if halo is None else halo, x])
    depth = (torch.arange(len(x), device=x.device) - first)[:, None]
    taps = conv.T.contiguous()
    out = x * taps[-1]
    for back in range(1, TAPS):
        out = out.addcmul(rows[TAPS - 1 - back : -back] * taps[-1 - back], (depth >= back).to(x.dtype))
    return out


def delta_rule(
    q: Tensor,  # [T, H, D]
    k: Tensor,  # [T, H, D]
    v: Tensor,  # [T, H, D]
    g: Tensor,  # [T, H, D] log-decay
    beta: Tensor,  # [T, H]
    first: Tensor,
    row: int,
    state: Tensor | StateScan,
) -> tuple[Tensor, Tensor]:
    """The recurrence's outputs [T, H, D] and its last state."""
    tokens = len(q)
    span = min(math.lcm(row, CHUNK), max(1, math.ceil(tokens / CHUNK)) * CHUNK)
    rows = max(1, math.ceil(tokens / span))
    padding = rows * span - tokens

    def chunked(x: Tensor) -> Tensor:  # [T, H, *] -> [N, R, H, C, *]; padding neither decays nor writes
        x = F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x
        return x.unflatten(0, (rows, -1, CHUNK)).permute(1, 0, 3, 2, 4).contiguous()

    q, k, v, g, beta = map(chunked, (q, k, v, g, beta[..., None]))
    first = torch.cat([first, (first[-1:] if tokens else first.new_full((1,), -1)).expand(padding)])
    position = torch.arange(rows * span, device=q.device)
    first, position = (x.view(rows, -1, 1, CHUNK, 1).transpose(0, 1) for x in (first, position))
    same_document = first <= position.mT
    inherits = first < position[..., :1, :]  # tokens that see the chunk's incoming state
    survives = same_document[..., -1:, :].mT  # tokens whose writes reach its outgoing state

    total = g.cumsum(-2)
    middle, end = total[..., CHUNK // 2 - 1, None, :].detach(), total[..., -1:, :]
    after, before = (total - middle).exp(), (k * (middle - total).exp()).mT
    reads = ((q * after) @ before).where(same_document & (position.mT <= position), 0)
    overlaps = ((k * after) @ before).where(same_document & (position.mT < position), 0) * beta

    from_start = total.exp() * inherits
    wanted = torch.cat([k * from_start, v], -1) * beta
    solved = torch.linalg.solve_triangular(overlaps, wanted, upper=False, unitriangular=True)
    w, u = solved.chunk(2, -1)
    erased, written = ((k * (end - total).exp() * survives).mT @ solved).chunk(2, -1)
    transitions = torch.diag_embed(from_start[..., -1, :]) - erased
    incoming = state if isinstance(state, Tensor) else IncomingState.apply(*summarise(transitions, written), state)
    states, outgoing = scan(transitions, written, incoming)
    o = (q * from_start) @ states + reads @ (u - w @ states)
    return o.permute(1, 0, 3, 2, 4).flatten(0, 2)[:tokens], outgoing


def scan(transitions: Tensor, writes: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Runs S <- transition S + write along N in [N, R, H, D, D]: each chunk's incoming state, and the last state."""
    states = [state.repeat(transitions.shape[1], 1, 1)]  # later rows start a document, so their masks drop it
    for transition, write in zip(transitions.flatten(1, 2).unbind(), writes.flatten(1, 2).unbind(), strict=True):
        states.append(torch.baddbmm(write, transition, states[-1]))
    return torch.stack(states[:-1]).view(writes.shape), states[-1][-len(state) :]


def summarise(transitions: Tensor, writes: Tensor) -> tuple[Tensor, ...]:
    """(M, Z), each [H, D, D], such that `scan` ends at M @ state + Z."""
    heads, size = writes.shape[2:4]
    identity = torch.eye(size, 2 * size, dtype=writes.dtype, device=writes.device).expand(heads, -1, -1)
    return scan(transitions, F.pad(writes, (size, 0)), identity)[1].chunk(2, -1)


class IncomingState(torch.autograd.Function):
    """The state that earlier shards leave. Backward passes later shards' gradient to this shard's (M, Z)."""

    @staticmethod
    def forward(ctx: Any, transition: Tensor, offset: Tensor, state_scan: StateScan) -> Tensor:
        incoming = state_scan(transition, offset, False)
        ctx.save_for_backward(transition, incoming)
        ctx.state_scan = state_scan
        return incoming

    @staticmethod
    def backward(ctx: Any, d_incoming: Tensor) -> tuple[Tensor, Tensor, None]:
        transition, incoming = ctx.saved_tensors
        d_outgoing = ctx.state_scan(transition.mT, d_incoming, True)
        return d_outgoing @ incoming.mT, d_outgoing, None
