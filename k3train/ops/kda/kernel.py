"""Kimi Delta Attention on Triton kernels: the order of the passes, and what forward saves for backward.

Beyond its inputs, forward saves the scan's outputs, the written values and two small matrices a chunk: three
tensors of the output's size when D is 128. Backward rebuilds the scan's other operands and every chunk's state.

Shapes: T tokens, H heads, D channels a head.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from k3train.ops.grads import Remade, add_gradients
from k3train.ops.kda import reference, scan
from k3train.ops.kda.chunk import Inputs
from k3train.ops.kda.chunk_backward import chunk_backward
from k3train.ops.kda.convolution import activate_backward
from k3train.ops.kda.output_norm import gated_norm, gated_norm_backward
from k3train.ops.kda.prepare import prepare
from k3train.ops.kda.reference import KdaWeights, StateScan
from k3train.ops.partials import summed

HEAD_SIZES = (16, 32, 64, 128)
MOST_TOKEN_HEADS = 2**29  # descriptors count rows in 32 bits, and q, k and v share one


def kda(
    qkv: Tensor,
    decay: Tensor,
    beta: Tensor,
    gate: Tensor,
    weights: KdaWeights,
    first: Tensor,
    row: int,
    eps: float,
    state: Tensor | StateScan | None = None,
    halo: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    heads, size = len(weights.a_log), len(weights.gain)
    if size not in HEAD_SIZES:
        raise ValueError(f"The KDA kernels take a head size in {HEAD_SIZES}, not {size}.")
    if len(qkv) * heads > MOST_TOKEN_HEADS:
        raise ValueError(f"{len(qkv)} tokens of {heads} heads pass the KDA kernels' limit of 2^29: split the row.")
    if not len(qkv):
        return reference.kda(qkv, decay, beta, gate, weights, first, row, eps, state, halo)
    state, across = (None, state) if callable(state) else (state, None)
    state = qkv.new_zeros(heads, size, size, dtype=torch.float32) if state is None else state
    return Kda.apply(qkv, decay, beta, gate, *weights, state, halo, first, row, eps, across)


def peak(d_states: Tensor) -> Tensor:
    """Each head's largest magnitude in [runs, H, D, D]."""
    return torch.linalg.vector_norm(d_states, torch.inf, (0, 2, 3))


class Kda(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        decay: Tensor,
        beta: Tensor,
        gate: Tensor,
        conv: Tensor,
        a_log: Tensor,
        dt_bias: Tensor,
        gain: Tensor,
        state: Tensor,
        halo: Tensor | None,
        first: Tensor,
        row: int,
        eps: float,
        across: StateScan | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.weights = conv, a_log, dt_bias, gain
        taps = conv.new_empty(conv.T.shape, dtype=torch.float32).copy_(conv.T)
        first = first.contiguous()
        last = torch.searchsorted(first, first, right=True, out_int32=True)
        qkv, decay, gate, a_log, dt_bias, gain = (t.contiguous() for t in (qkv, decay, gate, a_log, dt_bias, gain))
        halo = None if halo is None else halo.contiguous()
        beta = beta if beta.stride(1) == 1 else beta.contiguous()
        x = Inputs(qkv, halo, decay, beta, gate, taps, a_log, dt_bias, gain, first, last)

        runs = scan.schedule(x, row, must_chain=across is not None)
        operands, (_, _, values) = prepare(x)
        transitions, starts = None, state.contiguous()[None]
        if runs.chained:
            transitions, offsets = scan.summarise(operands, values, runs)
            starts = scan.chain(transitions, offsets, state, across, reverse=False)
        written, outputs, state = scan.scan_forward(operands, values, starts, runs)
        ctx.save_for_backward(*x, operands.solve, operands.reads, written, outputs, starts, transitions)
        ctx.runs, ctx.eps, ctx.across = runs, eps, across
        ctx.remade = Remade(ctx, y := gated_norm(x, outputs, eps))
        return y, state

    @staticmethod
    def backward(ctx: Any, d_y: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
        *given, solve, reads, written, outputs, starts, transitions = ctx.saved_tensors
        x, runs, d_ends = Inputs(*given), ctx.runs, d_state.contiguous()[None]
        peaks, y = peak(d_ends), ctx.remade.buffer(d_y)
        d_outputs, d_gate, d_gains = gated_norm_backward(x, outputs, ctx.eps, d_y.contiguous(), y, peaks)
        ctx.remade.deliver(y)
        del y
        operands, active = prepare(x, (solve, reads))
        if runs.chained:
            offsets = scan.summarise_backward(operands, d_outputs, peaks, runs)
            d_ends = scan.chain(transitions.mT, offsets, d_state, ctx.across, reverse=True)
            peaks = peaks.maximum(peak(d_ends))
        d_states, d_state = scan.scan_backward(operands, d_outputs, peaks, d_ends, active[2], runs)
        states = scan.replay(operands, written, starts, runs)
        del operands
        d_decay, d_beta, d_gates = chunk_backward(x, active, written, d_outputs, states, d_states, peaks)
        del d_outputs, states, d_states
        d_qkv, d_halo, d_taps = activate_backward(x, active, peaks)
        d_weights = add_gradients(ctx.weights, partial(_add_parts, d_taps, d_gates, d_gains))
        return d_qkv, d_decay, d_beta, d_gate, *d_weights, d_state, d_halo, None, None, None, None


def _add_parts(d_taps: Tensor, d_gates: Tensor, d_gains: Tensor, *totals: Tensor) -> None:
    d_a_log, d_dt_bias = summed(d_gates)
    torch._foreach_add_(totals, (summed(d_taps), d_a_log.sum(1), d_dt_bias.flatten(), summed(d_gains).sum(0)))
