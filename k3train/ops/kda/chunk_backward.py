"""The gradients of q, k, the decay and beta in each chunk, given its state and its outgoing state's gradient.

With `new` the written values, a query-key product's gradient is d_output . new and a key-key product's is -d_v . new.
The summed log-decay's gradient is what a token gains as a reader less what it loses as a writer. Both sides use the
same rounded operands, so each pair of tokens cancels exactly outside the stretch between them.

Shapes: T tokens, H heads, D channels a head, N chunks, C tokens a chunk.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.fastmath import INTERPRETED
from k3train.ops.kda.chunk import (
    CHUNK,
    GATE_FLOOR,
    LOG2_E,
    MOST_CHANNELS,
    TILE,
    Inputs,
    blocks,
    centring,
    closure,
    decays,
    documents,
    gradient_unit,
    narrow,
    paired,
    reciprocal,
    scale_tile,
    warps,
)


def chunk_backward(
    x: Inputs,
    active: Tensor,  # [3, H, N, C, D]: q, k and the gradient of v. The gradients of q and k replace them
    written: Tensor,  # [H, N, C, D]
    d_outputs: Tensor,  # [H, N, C, D]
    states: Tensor,  # [H, N, D, D]
    d_states: Tensor,  # [H, N, D, D]
    peaks: Tensor,  # [H]
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of decay and beta, and parts [N, 2, H, D] of those of a_log and dt_bias."""
    heads, chunks, size = x.sizes
    keys = min(size, MOST_CHANNELS)
    d_decay, d_beta = torch.empty_like(x.decay), x.beta.new_empty(x.beta.shape)
    d_gates = x.qkv.new_empty(chunks, 2, heads, size, dtype=torch.float32)
    chunk_backward_kernel[(chunks * heads * size // keys,)](
        x.decay, x.beta, x.a_log, x.dt_bias, x.first, x.last, active, written, d_outputs, states, d_states, peaks,
        d_beta, d_gates, blocks(x.decay, columns=keys), blocks(d_decay, columns=keys),
        TensorDescriptor.from_tensor(active.flatten(1, 3), [2, CHUNK.value, keys]),
        len(x.qkv), x.beta.stride(0), H=heads, D=size, KEYS=keys, VALUES=min(size, 32), num_warps=warps(peaks.device),
    )  # fmt: skip
    return d_decay, d_beta, d_gates


@triton.jit
def prefetch(block: tl.tensor, stride: tl.constexpr, rows: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """Starts moving a block of up to CHUNK rows into the L2 cache, in 32-byte sectors."""
    if not INTERPRETED:
        row = tl.minimum(tl.arange(0, CHUNK), rows - 1)[:, None]
        sectors = block + (row * stride + 16 * tl.arange(0, COLUMNS // 16)[None, :])
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [sectors], tl.int32, is_pure=False, pack=1)


@triton.jit
def broaden(x: tl.tensor) -> tl.tensor:
    """Undoes `narrow` to bf16, afresh at each use, so that the pairs stay packed in between."""
    if x.dtype == tl.bfloat16:
        unpack: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(unpack, "=&r,=r,r", [x], tl.float32, is_pure=False, pack=2)
    return x


@triton.jit
def diagonal(square: tl.tensor) -> tl.tensor:
    index = tl.arange(0, square.shape[0])
    return tl.sum(tl.where(index[:, None] == index[None, :], square, 0.0), 1)


@triton.jit
def by_tile(pairs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The pairs within a tile, and those across the two."""
    across = (tl.arange(0, CHUNK)[:, None] < TILE) & (tl.arange(0, CHUNK)[None, :] >= TILE)
    return narrow(tl.where(across, 0.0, pairs), dtype), narrow(tl.where(across, pairs, 0.0), dtype)


@triton.jit
def reader_gradient(
    by_state: tl.tensor,
    k_fall: tl.tensor,
    within: tl.tensor,
    across: tl.tensor,
    heirs: tl.tensor,
    early: tl.tensor,
    late: tl.tensor,
) -> tl.tensor:
    """The gradient of a query or key times `rise`, from reading the incoming state and earlier keys."""
    grad = tl.where(tl.arange(0, CHUNK)[None, :] < heirs, scale_tile(by_state, 1, early), 0.0)
    return tl.dot(k_fall, within, scale_tile(tl.dot(k_fall, across, grad) * early, 1, late))


@triton.jit(do_not_specialize=["tokens", "beta_stride"], do_not_specialize_on_alignment=["beta"])
def chunk_backward_kernel(
    decay: tl.tensor,
    beta: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    active: tl.tensor,
    written: tl.tensor,
    d_outputs: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    peaks: tl.tensor,
    d_beta: tl.tensor,
    d_gates: tl.tensor,  # [N, 2, H, D]: partial sums for a_log and dt_bias
    decay_blocks: tl.tensor,
    d_decay: tl.tensor,
    queries_and_keys: tl.tensor,
    tokens: tl.tensor,
    beta_stride: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    HALF: tl.constexpr = active.dtype.element_ty
    RANGED: tl.constexpr = decay.dtype.element_ty
    job, key = tl.program_id(0) // (D // KEYS), tl.program_id(0) % (D // KEYS) * KEYS
    head, start, padded = job % H, job // H * CHUNK, tl.cdiv(tokens, CHUNK) * CHUNK
    row, part = head * padded + start, padded.to(tl.int64) * H * D
    place, token, channel = row.to(tl.int64) * D, tl.arange(0, CHUNK), key + tl.arange(0, KEYS)
    d_values = active + 2 * part + place
    written, d_outputs = written + place, d_outputs + place
    states, d_states = states + place // CHUNK * D, d_states + place // CHUNK * D
    for block in tl.static_range(3):
        prefetch(active + block * part + place + key, D, CHUNK, KEYS)
    prefetch(decay + (start.to(tl.int64) * H + head) * D + key, H * D, tokens - start, KEYS)
    prefetch(written + key, D, CHUNK, KEYS)
    prefetch(d_outputs + key, D, CHUNK, KEYS)
    prefetch(states + key * D, D, KEYS, D)
    prefetch(d_states + key * D, D, KEYS, D)

    unit, real = gradient_unit(peaks + head), start + token < tokens
    ends, heirs, survivors = documents(first, last, start, tokens)
    rate, bias = tl.exp(tl.load(a_log + head).to(tl.float32)), tl.load(dt_bias + head * D + channel)
    logit = tl.load(beta + (start + token).to(tl.int64) * beta_stride + head, real, 0.0)
    centre, later = centring(HALF), tl.where(token[:, None] >= token[None, :], 1.0, 0.0).to(RANGED)

    # Every sum over values. d_kk and d_eraser lack their minus sign.
    d_qk, d_kk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_query, d_eraser = tl.zeros((KEYS, CHUNK), tl.float32), tl.zeros((KEYS, CHUNK), tl.float32)
    d_writer, d_kept = tl.zeros((KEYS, CHUNK), tl.float32), tl.zeros((KEYS, KEYS), tl.float32)
    for offset in range(0, D, VALUES):
        value = offset + tl.arange(0, VALUES)
        rows, square = token[:, None] * D + value[None, :], value[:, None] * D + channel[None, :]
        new, d_value = tl.load(written + rows), tl.load(d_values + rows).T
        d_out = (tl.load(d_outputs + rows).to(tl.float32) * (1 / unit)).to(HALF).T
        state, d_state = tl.load(states + square).T, tl.load(d_states + square)
        d_qk, d_query = tl.dot(new, d_out, d_qk), tl.dot(state, d_out, d_query)
        d_kk, d_eraser = tl.dot(new, d_value, d_kk), tl.dot(state, d_value, d_eraser)
        d_writer, d_kept = tl.dot(d_state.T, new.T, d_writer), tl.dot(state, d_state, d_kept)
    d_kept = diagonal(d_kept)
    bias = tl.where(tokens < 0, d_kept, bias.to(tl.float32))  # changes nothing, but gives the gates a matmul's layout

    if key == 0:  # new . d_v is beta^2 times beta's gradient, and (1 - beta) / beta is exp(-logit)
        d_logit = diagonal(d_kk) * tl.exp(tl.minimum(-logit.to(tl.float32), 80.0)) * unit
        tl.store(d_beta + (start + token).to(tl.int64) * H + head, d_logit, real)
    qk_within, qk_across = by_tile(paired(d_qk, ends, False), RANGED)
    kk_within, kk_across = by_tile(paired(-d_kk, ends, True), RANGED)

    # From here on the three gradients are those of q_rise, k_rise and k_fall.
    closed, _ = closure(decay_blocks.load([start, head * D + key]), rate, bias)
    rise, early, late = decays(closed, tokens - start, centre)
    q, k = queries_and_keys.load([0, row, key]).permute(1, 2, 0).split()
    q, k = q.T.to(tl.float32), k.T.to(tl.float32)
    q_rise, k_rise, k_fall = narrow(q * rise, RANGED), narrow(k * rise, RANGED), narrow(k * reciprocal(rise), RANGED)
    d_writer = tl.where(token[None, :] >= survivors, scale_tile(d_writer, 0, late), 0.0)
    d_end = tl.sum(broaden(k_fall) * scale_tile(d_writer * late, 0, early), 1, keep_dims=True)
    d_end += tl.where(survivors < 0, d_kept[:, None] * (early * late) * (early * late), 0.0)
    d_writer = tl.dot(k_rise, kk_across.T, tl.dot(q_rise, qk_across.T, d_writer))
    d_writer = tl.dot(k_rise, kk_within.T, tl.dot(q_rise, qk_within.T, scale_tile(d_writer * late, 0, early)))
    d_eraser = reader_gradient(-d_eraser, k_fall, kk_within, kk_across, heirs, early, late)
    d_query = reader_gradient(d_query, k_fall, qk_within, qk_across, heirs, early, late)

    # A log-decay enters the sums of all later tokens. Their gradients cancel heavily, so each takes two bf16 terms.
    d_sum = broaden(q_rise) * d_query + broaden(k_rise) * d_eraser - broaden(k_fall) * d_writer
    coarse = narrow(d_sum, RANGED)
    d_log = tl.dot((d_sum - broaden(coarse)).to(RANGED), later, tl.dot(coarse, later)) + d_end

    # The gates and `rise` are computed again, since keeping them would spill registers.
    closed, exponent = closure(decay_blocks.load([start, head * D + key]), rate, bias)
    grad = d_log * (closed - closed * closed) * tl.where(real[None, :], unit * rate * GATE_FLOOR, 0.0)
    d_decay.store([start, head * D + key], grad.to(RANGED).T)
    d_gates += (job // H * 2 * H + head).to(tl.int64) * D + channel
    tl.store(d_gates, tl.sum(grad * exponent, 1) / (rate * -LOG2_E))
    tl.store(d_gates + H * D, tl.sum(grad, 1))
    rise, _, _ = decays(closed, tokens - start, centre)
    d_q, d_k = d_query * rise, d_eraser * rise + d_writer * reciprocal(rise)
    queries_and_keys.store([0, row, key], tl.join(d_q.to(HALF), d_k.to(HALF)).permute(2, 1, 0))
