"""The elementwise gates as one Triton pass each way. They save only their inputs, which may be column slices.

Shapes: T tokens, W width.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.gates.situ import situ
from k3train.ops.grads import Remade

BLOCK = tl.constexpr(1024)  # elements a program: one 16-byte access a thread


def situ_glu(both: Tensor, caps: tuple[float, float]) -> Tensor:
    return _SituGlu.apply(_dense_rows(both), caps)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _SigmoidGate.apply(_dense_rows(x), _dense_rows(gate))


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _grid(x: Tensor) -> tuple[int]:
    return (triton.cdiv(x.numel(), BLOCK.value),)


class _SituGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, caps: tuple[float, float]) -> Tensor:
        ctx.save_for_backward(both)
        ctx.caps = caps
        out = both.new_empty(len(both), both.shape[1] // 2)
        _situ_forward[_grid(out)](both, out, *out.shape, both.stride(0), caps)
        ctx.remade = Remade(ctx, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        (both,), d_out = ctx.saved_tensors, _dense_rows(d_out)
        d_both, out = both.new_empty(both.shape), ctx.remade.buffer(both)
        _situ_backward[_grid(d_out)](both, d_out, d_both, out, *d_out.shape, both.stride(0), d_out.stride(0), ctx.caps)
        ctx.remade.deliver(out)
        return d_both, None


class _SigmoidGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(x, gate)
        out = x.new_empty(x.shape)
        _sigmoid_forward[_grid(x)](x, gate, out, *x.shape, x.stride(0), gate.stride(0))
        ctx.remade = Remade(ctx, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        (x, gate), d_out = ctx.saved_tensors, _dense_rows(d_out)
        d_x, d_gate, out = x.new_empty(x.shape), gate.new_empty(x.shape), ctx.remade.buffer(x)
        strides = x.stride(0), gate.stride(0), d_out.stride(0)
        _sigmoid_backward[_grid(x)](x, gate, d_out, d_x, d_gate, out, *x.shape, *strides)
        ctx.remade.deliver(out)
        return d_x, d_gate


@triton.jit
def _elements(tokens: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows, columns and mask of this program's share of [T, W]. It runs across rows, so any width fills it."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return index // W, index % W, index // W < tokens


@triton.jit(do_not_specialize=["tokens"])
def _situ_forward(
    both: tl.tensor, out: tl.tensor, tokens: tl.tensor, W: tl.constexpr, STRIDE: tl.constexpr, CAPS: tl.constexpr
) -> None:
    row, column, inside = _elements(tokens, W)
    both += row * STRIDE + column
    value, _, _ = situ(tl.load(both, inside).to(tl.float32), tl.load(both + W, inside).to(tl.float32), CAPS)
    tl.store(out + row * W + column, value, inside)


@triton.jit(do_not_specialize=["tokens"])
def _situ_backward(
    both: tl.tensor,
    d_out: tl.tensor,
    d_both: tl.tensor,
    out: tl.tensor | None,  # to write again
    tokens: tl.tensor,
    W: tl.constexpr,
    STRIDE: tl.constexpr,
    D_OUT_STRIDE: tl.constexpr,
    CAPS: tl.constexpr,
) -> None:
    row, column, inside = _elements(tokens, W)
    both += row * STRIDE + column
    d_both += row * 2 * W + column
    value, by_gate, by_up = situ(tl.load(both, inside).to(tl.float32), tl.load(both + W, inside).to(tl.float32), CAPS)
    d_value = tl.load(d_out + row * D_OUT_STRIDE + column, inside).to(tl.float32)
    tl.store(d_both, d_value * by_gate, inside)
    tl.store(d_both + W, d_value * by_up, inside)
    if out is not None:
        tl.store(out + row * W + column, value, inside)


@triton.jit(do_not_specialize=["tokens"])
def _sigmoid_forward(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    W: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
) -> None:
    row, column, inside = _elements(tokens, W)
    opening = tl.sigmoid(tl.load(gate + row * GATE_STRIDE + column, inside).to(tl.float32))
    tl.store(out + row * W + column, tl.load(x + row * X_STRIDE + column, inside) * opening, inside)


@triton.jit(do_not_specialize=["tokens"])
def _sigmoid_backward(
    x: tl.tensor,
    gate: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_gate: tl.tensor,
    out: tl.tensor | None,  # to write again
    tokens: tl.tensor,
    W: tl.constexpr,
    X_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    D_OUT_STRIDE: tl.constexpr,
) -> None:
    row, column, inside = _elements(tokens, W)
    opening = tl.sigmoid(tl.load(gate + row * GATE_STRIDE + column, inside).to(tl.float32))
    value = tl.load(x + row * X_STRIDE + column, inside)
    d_value = tl.load(d_out + row * D_OUT_STRIDE + column, inside) * opening
    tl.store(d_x + row * W + column, d_value, inside)
    tl.store(d_gate + row * W + column, d_value * value * (1 - opening), inside)
    if out is not None:
        tl.store(out + row * W + column, value * opening, inside)
