"""The short convolution, SiLU and the L2 norm of queries and keys, forward and backward.

A thread takes consecutive tokens of a few channels, so the convolution's window stays in its registers.

Shapes: T tokens, H heads, D channels a head, N chunks, C tokens a chunk. A slot is one head's q, k or v.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.fastmath import sigmoid, tanh
from k3train.ops.kda import reference
from k3train.ops.kda.chunk import CHUNK, Inputs, gradient_unit

TAPS = tl.constexpr(reference.TAPS)
L2_EPS = tl.constexpr(reference.L2_EPS)
STRETCH = tl.constexpr(192)  # tokens a backward program


def activate_backward(x: Inputs, d_active: Tensor, peaks: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gradients of qkv and the halo, and parts of the taps', from those of q, k and v [3, H, N, C, D]."""
    heads, _, size = x.sizes
    slots, stretches = 256 // size, triton.cdiv(len(x.qkv) + TAPS.value - 1, STRETCH.value)
    d_qkv, d_halo = torch.empty_like(x.qkv), None if x.halo is None else torch.empty_like(x.halo)
    d_taps = x.taps.new_empty(stretches, *x.taps.T.shape)
    activate_backward_kernel[(stretches * triton.cdiv(3 * heads, slots),)](
        x.qkv, x.halo, x.taps, x.first, d_active, peaks, d_qkv, d_halo, d_taps, len(x.qkv),
        H=heads, D=size, SLOTS=slots, num_warps=1, maxnreg=168,
    )  # fmt: skip
    return d_qkv, d_halo, d_taps


@triton.jit
def row_at(
    rows: tl.tensor, halo: tl.tensor, token: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The address of a token's row, which lies in the halo for the few before the first, and whether there is one."""
    if halo is not None:
        rows = tl.where(token < 0, halo + (TAPS - 1) * WIDTH, rows)
    return rows + token.to(tl.int64) * WIDTH, (token >= (0 if halo is None else 1 - TAPS)) & (token < tokens)


@triton.jit
def load_row(
    qkv: tl.tensor, halo: tl.tensor, token: tl.tensor, tokens: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    row, exists = row_at(qkv, halo, token, tokens, WIDTH)
    return tl.load(row + channel, exists, 0.0).to(tl.float32)


@triton.jit
def activate(
    qkv: tl.tensor,
    halo: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    active: tl.tensor,  # [3, H, N, C, D]
    head: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Stores one chunk of a head's q, k and, if PARTS is 3, v. They are zero past the last token."""
    RUN: tl.constexpr = D // 16  # leaves 8 channels to each of 128 threads
    WIDTH: tl.constexpr = 3 * H * D
    token = start + RUN * tl.arange(0, CHUNK // RUN)[:, None]
    column = tl.broadcast_to(tl.arange(0, D)[None, :], (CHUNK // RUN, D))
    depths: tl.tuple = ()
    for step in tl.static_range(RUN):
        depths += (token + step - tl.load(first + token + step, token + step < tokens, token + step),)
    for slot in range(head, PARTS * H, H):
        channel = slot * D + column
        rows: tl.tuple = ()
        halved: tl.tuple = ()
        for step in tl.static_range(1 - TAPS, RUN):
            rows += (load_row(qkv, halo, token + step, tokens, channel, WIDTH),)
        for tap in tl.static_range(TAPS):
            halved += (0.5 * tl.load(taps + tap * WIDTH + channel),)
        out = active + (slot * tl.cdiv(tokens, CHUNK) * CHUNK + token).to(tl.int64) * D + column
        for step in tl.static_range(RUN):
            half = rows[step + TAPS - 1] * halved[TAPS - 1]
            for tap in tl.static_range(TAPS - 1):
                half = tl.where(depths[step] >= TAPS - 1 - tap, half + rows[step + tap] * halved[tap], half)
            x = half * tanh(half) + half  # the SiLU of twice `half`
            scale = tl.where(slot < 2 * H, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + L2_EPS), 1.0)
            tl.store(out + step * D, x * scale)


@triton.jit(do_not_specialize=["tokens"])
def activate_backward_kernel(
    qkv: tl.tensor,
    halo: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    d_active: tl.tensor,
    peaks: tl.tensor,
    d_qkv: tl.tensor,
    d_halo: tl.tensor,
    d_taps: tl.tensor,  # [stretches, 3*H*D, TAPS] partial sums
    tokens: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Each token finishes the gradient of the row three before it. The digit in a name counts tokens back."""
    WIDTH: tl.constexpr = 3 * H * D
    stretch, group = tl.program_id(0) // tl.cdiv(3 * H, SLOTS), tl.program_id(0) % tl.cdiv(3 * H, SLOTS)
    slot = tl.minimum(group * SLOTS + tl.arange(0, SLOTS), 3 * H - 1)[:, None]  # spare slots repeat the last
    start, channel = stretch * STRETCH, slot * D + tl.arange(0, D)[None, :]
    d_active += (slot * tl.cdiv(tokens, CHUNK) * CHUNK).to(tl.int64) * D + tl.arange(0, D)[None, :]
    unit = gradient_unit(peaks + slot % H)

    w3, w2 = tl.load(taps + channel), tl.load(taps + WIDTH + channel)
    w1, w0 = tl.load(taps + 2 * WIDTH + channel), tl.load(taps + 3 * WIDTH + channel)
    x1 = load_row(qkv, halo, start - 4, tokens, channel, WIDTH)
    x2 = load_row(qkv, halo, start - 5, tokens, channel, WIDTH)
    x3 = load_row(qkv, halo, start - 6, tokens, channel, WIDTH)
    zero = tl.zeros((SLOTS, D), tl.float32)
    dx1, dx2, dx3, dw0, dw1, dw2, dw3 = zero, zero, zero, zero, zero, zero, zero
    for step in tl.range(-3, tl.minimum(STRETCH, tokens + 3 - start), num_stages=4):
        token = start + step
        real = (token >= 0) & (token < tokens)
        x0 = load_row(qkv, halo, token, tokens, channel, WIDTH)
        grad = tl.load(d_active + token.to(tl.int64) * D, real, 0.0).to(tl.float32)
        depth = token - tl.load(first + token, real, -2 * TAPS)
        x1, x2, x3 = tl.where(depth >= 1, x1, 0.0), tl.where(depth >= 2, x2, 0.0), tl.where(depth >= 3, x3, 0.0)
        mixed = w0 * x0 + w1 * x1 + w2 * x2 + w3 * x3
        gate = sigmoid(mixed)
        active = mixed * gate
        scale = tl.where(slot < 2 * H, tl.rsqrt(tl.sum(active * active, 1, keep_dims=True) + L2_EPS), 1.0)
        along = tl.where(slot < 2 * H, tl.sum(active * grad, 1, keep_dims=True) * scale * scale, 0.0)
        grad = (grad - along * active) * (scale * unit) * (gate + active - active * gate)
        if step >= 0:  # the three tokens before belong to the stretch before
            dw0, dw1, dw2, dw3 = dw0 + grad * x0, dw1 + grad * x1, dw2 + grad * x2, dw3 + grad * x3
        row, exists = row_at(d_qkv, d_halo, token - 3, tokens, WIDTH)
        tl.store(row + channel, tl.where(depth >= 3, dx3 + grad * w3, dx3), exists & (step >= 0))
        dx3, dx2 = tl.where(depth >= 2, dx2 + grad * w2, dx2), tl.where(depth >= 1, dx1 + grad * w1, dx1)
        dx1, x1, x2, x3 = grad * w0, x0, x1, x2
    d_taps += (stretch.to(tl.int64) * WIDTH + channel[:, :, None, None]) * TAPS + tl.arange(0, TAPS).reshape(2, 2)
    tl.store(d_taps, tl.join(tl.join(dw3, dw1), tl.join(dw2, dw0)))
