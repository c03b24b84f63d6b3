"""Rotary position embedding on a Triton kernel. Forward works in place, and backward turns the gradients back."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(1024)  # elements a program: one 16-byte access a thread


def rotated(qkv: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _Rotated.apply(qkv.contiguous(), torch.view_as_real(turns.contiguous()))


class _Rotated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, turns: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(turns)
        qk = qkv[:, :2].flatten(1, 2)
        _turn(qk, qk, turns, sign=1)
        return qkv.detach().unbind(1)

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor, d_v: Tensor) -> tuple[Tensor, None]:
        (turns,), d_qkv = ctx.saved_tensors, d_q.new_empty(len(d_q), 3, *d_q.shape[1:])
        for grad, part, sign in zip((d_q, d_k, d_v), d_qkv.unbind(1), (-1, -1, 0), strict=True):
            _turn(grad.contiguous(), part, turns, sign)
        return d_qkv, None


def _turn(x: Tensor, out: Tensor, turns: Tensor, sign: int) -> None:
    """x and out are [T, H, D], with any stride between tokens. A sign of 0 copies."""
    tokens, heads, dim = x.shape
    grid = (triton.cdiv(x.numel(), BLOCK.value),)
    _rotate[grid](x, out, turns, tokens, heads * dim, dim, x.stride(0), out.stride(0), sign)


@triton.jit(do_not_specialize=["tokens"])
def _rotate(
    x: tl.tensor,
    out: tl.tensor,
    turns: tl.tensor,
    tokens: tl.tensor,
    W: tl.constexpr,
    D: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    SIGN: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // W, index % W
    values = tl.load(x + row * X_STRIDE + column, row < tokens)
    if SIGN != 0:
        a, b = values.to(tl.float32).reshape(BLOCK // 2, 2).split()
        cos, sin = tl.load(turns + row * D + index % D, row < tokens).reshape(BLOCK // 2, 2).split()
        values = tl.interleave(a * cos - SIGN * b * sin, b * cos + SIGN * a * sin)
    tl.store(out + row * OUT_STRIDE + column, values, row < tokens)
