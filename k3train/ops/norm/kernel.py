"""RMSNorm on Triton kernels. Backward reads x and the output's gradient once, and nothing else is saved."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.grads import Remade, add_gradients
from k3train.ops.norm.rows import (
    inverse_rms,
    load,
    load_vector,
    locate,
    norm_gradients,
    own_tiles,
    prefetch,
    store_vector,
    tile_for,
)
from k3train.ops.partials import summed


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return _RmsNorm.apply(x if x.stride(1) == 1 else x.contiguous(), gain.contiguous(), eps)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        tokens, width = x.shape
        tile, out = tile_for(width), x.new_empty(x.shape)
        _norm_forward[(tile.to_cover(tokens),)](x, gain, out, eps, tokens, x.stride(0), width, **tile._asdict())
        ctx.save_for_backward(x)
        ctx.gain, ctx.eps, ctx.remade = gain, eps, Remade(ctx, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (x,), gain, out = ctx.saved_tensors, ctx.gain, ctx.remade.buffer(d_out)
        tokens, width = x.shape
        tile = tile_for(width, backward=True)
        programs = tile.resident(tokens, x.device)
        d_x, d_gains = x.new_empty(x.shape), x.new_empty(programs, width, dtype=torch.float32)
        _norm_backward[(programs,)](
            x, gain, d_out.contiguous(), out, d_x, d_gains, ctx.eps, tokens, x.stride(0), width, **tile._asdict()
        )
        ctx.remade.deliver(out)
        return d_x, *add_gradients([gain], lambda total: total.add_(summed(d_gains))), None


@triton.jit(do_not_specialize=["tokens"])
def _norm_forward(
    x: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, inside = locate(tl.program_id(0), tokens, WIDTH, ROWS, COLUMNS)
    x = load(x + rows * stride + columns, inside)
    tl.store(out + rows * WIDTH + columns, x * inverse_rms(x, eps, WIDTH) * load_vector(gain, WIDTH, COLUMNS), inside)


@triton.jit(do_not_specialize=["tokens"])
def _norm_backward(
    x: tl.tensor,
    gain: tl.tensor,
    d_out: tl.tensor,
    out: tl.tensor | None,  # to write again
    d_x: tl.tensor,
    d_gains: tl.tensor,  # [programs, W]
    eps: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    gain = load_vector(gain, WIDTH, COLUMNS)
    d_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    start, end = own_tiles(tokens, ROWS)
    for tile in range(start, end):
        rows, columns, inside = locate(tile, tokens, WIDTH, ROWS, COLUMNS)
        at = rows * WIDTH + columns
        prefetch(x, rows + ROWS, stride, tokens, WIDTH)
        prefetch(d_out, rows + ROWS, WIDTH, tokens, WIDTH)
        d_rows, d_gain_rows, normed = norm_gradients(
            load(x + rows * stride + columns, inside), gain, load(d_out + at, inside), eps, WIDTH
        )
        tl.store(d_x + at, d_rows, inside)
        if out is not None:
            tl.store(out + at, normed, inside)
        d_gain += d_gain_rows
    store_vector(d_gains, tl.program_id(0), d_gain, WIDTH)
