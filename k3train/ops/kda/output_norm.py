"""The gated RMS norm of each head's output, forward and backward.

The scan leaves out the queries' factor D^-1/2, which only changes the norm's epsilon to D * eps.

Shapes: T tokens, H heads, D channels a head, N chunks, C tokens a chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.kda.chunk import CHUNK, Inputs, logistic


def gated_norm(x: Inputs, outputs: Tensor, eps: float) -> Tensor:
    """Takes the scan's outputs [H, N, C, D] to y [T, H*D]."""
    heads, chunks, size = x.sizes
    y = torch.empty_like(x.gate)
    norm_kernel[(chunks * heads,)](
        outputs, x.gate, x.gain, y, eps, len(y), heads, size, ROWS=min(4096 // size, CHUNK.value)
    )
    return y


def gated_norm_backward(
    x: Inputs, outputs: Tensor, eps: float, d_y: Tensor, y: Tensor | None, peaks: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the outputs and the gate, and parts [N, H, D] of the gain's. Writes `y` again, if it is given.

    Raises `peaks` [H] to the largest of the outputs' gradients.
    """
    heads, chunks, size = x.sizes
    d_outputs, d_gate = torch.empty_like(outputs, dtype=d_y.dtype), torch.empty_like(x.gate)
    d_gain = peaks.new_empty(chunks, heads, size)
    norm_backward_kernel[(chunks * heads,)](
        outputs,
        x.gate,
        x.gain,
        d_y,
        y,
        d_outputs,
        d_gate,
        d_gain,
        peaks,
        eps,
        len(d_y),
        heads,
        size,
        ROWS=1024 // size,
        num_warps=2,
    )
    return d_outputs, d_gate, d_gain


@triton.jit
def load_rows(
    outputs: tl.tensor,
    offset: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Rows of this program's chunk and their norm's scale, their places in [H, N, C, D] and in [T, H*D], and which
    of them are tokens."""
    head, start = (tl.program_id(0) % H).to(tl.int64), (tl.program_id(0) // H * CHUNK).to(tl.int64)
    row, channel = offset + tl.arange(0, ROWS)[:, None], tl.arange(0, D)[None, :]
    inner = (head * tl.cdiv(tokens, CHUNK) * CHUNK + start) * D + (row * D + channel)
    out = tl.load(outputs + inner).to(tl.float32)
    scale = tl.rsqrt(tl.sum(out * out, 1, keep_dims=True) / D + D * eps)
    return out * scale, scale, inner, (start * H + head) * D + (row * H * D + channel), start + row < tokens


@triton.jit
def load_gains(gain: tl.tensor, D: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(gain + tl.broadcast_to(tl.arange(0, D)[None, :], (ROWS, D))).to(tl.float32)


@triton.jit(do_not_specialize=["tokens"])
def norm_kernel(
    outputs: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    y: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    gains = load_gains(gain, D, ROWS)
    for offset in range(0, CHUNK, ROWS):
        out, _, _, outer, real = load_rows(outputs, offset, tokens, eps, H, D, ROWS)
        tl.store(y + outer, out * gains * logistic(tl.load(gate + outer, real, 0.0).to(tl.float32)), real)


@triton.jit(do_not_specialize=["tokens"])
def norm_backward_kernel(
    outputs: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    d_y: tl.tensor,
    y: tl.tensor | None,
    d_outputs: tl.tensor,
    d_gate: tl.tensor,
    d_gain: tl.tensor,  # [N, H, D] partial sums
    peaks: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    gains = load_gains(gain, D, ROWS)
    d_gains, peak = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS,), tl.float32)
    for offset in range(0, CHUNK, ROWS):
        out, scale, inner, outer, real = load_rows(outputs, offset, tokens, eps, H, D, ROWS)
        logits, grad = tl.load(gate + outer, real, 0.0).to(tl.float32), tl.load(d_y + outer, real, 0.0).to(tl.float32)
        opened = logistic(logits)
        if y is not None:
            tl.store(y + outer, out * gains * opened, real)
        grad *= opened
        d_gains += grad * out
        grad *= gains
        tl.store(d_gate + outer, grad * out * (1 - opened), real)
        grad = (grad - out * (tl.sum(grad * out, 1, keep_dims=True) / D)) * scale
        tl.store(d_outputs + inner, grad)
        peak = tl.maximum(peak, tl.max(tl.abs(grad), 1))
    tl.store(d_gain + tl.program_id(0).to(tl.int64) * D + tl.arange(0, D), tl.sum(d_gains, 0))
    tl.atomic_max(peaks + tl.program_id(0) % H, tl.max(peak), sem="relaxed")
