"""Block Attention Residuals on Triton kernels. T tokens, W channels, N sources.

The kernels loop over the sources at run time, so that mixes with different numbers of them share compiled code.
"""

from collections.abc import Sequence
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
    row_dot,
    store_vector,
    tile_for,
)
from k3train.ops.partials import summed

MAX_SOURCES = 16
SLOTS = 8  # mixes share a compiled kernel if they have as many sources, rounded up to a multiple of this


def attnres(
    sources: Sequence[Tensor], update: Tensor | None, query: Sequence[Tensor], gain: Tensor, eps: float
) -> tuple[Tensor, tuple[Tensor, ...]]:
    if len(sources) > MAX_SOURCES:
        raise ValueError(f"The AttnRes kernels mix at most {MAX_SOURCES} sources, not {len(sources)}")
    tensors = (x if x is None else x.contiguous() for x in (update, *(query or (None, None)), gain, *sources))
    out, *sources = _AttnRes.apply(eps, *tensors)
    return out, tuple(sources)


class _AttnRes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, eps: float, update: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.vectors, sources = tensors[:3], tensors[3:]
        *closed, running = sources
        tokens, width = running.shape
        ctx.eps, ctx.updated = eps, update is not None
        out, total = torch.empty_like(running), torch.empty_like(running) if ctx.updated else running
        stats = running.new_empty(tokens, 2 * len(sources) + 1, dtype=torch.float32)
        tile = tile_for(width)
        _mix_forward[(tile.to_cover(tokens),)](
            _slots(sources, out), update if ctx.updated else out, total, *_vectors(*ctx.vectors), out, stats,
            eps, tokens, len(sources), int(ctx.updated), width, **tile._asdict()
        )  # fmt: skip
        ctx.save_for_backward(stats, *closed, total)
        ctx.remade = Remade(ctx, out)
        ctx.set_materialize_grads(False)
        return out, *closed, total

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, *so_far: Tensor | None) -> tuple[Tensor | None, ...]:
        stats, *sources = ctx.saved_tensors
        tokens, width = sources[0].shape
        d_out = torch.zeros_like(sources[0]) if d_out is None else d_out.contiguous()
        d_sources = [torch.empty_like(source) for source in sources]
        present = sum(1 << i for i, grad in enumerate(so_far) if grad is not None)
        tile = tile_for(width, backward=True)
        programs = tile.resident(tokens, d_out.device)
        partial_sums, out = stats.new_empty(programs, 2, width), ctx.remade.buffer(d_out)
        _mix_backward[(programs,)](
            _slots(sources, d_out), _slots(so_far, d_out), _slots(d_sources, d_out), *_vectors(*ctx.vectors), stats,
            d_out, out, partial_sums, ctx.eps, tokens, len(sources), present, width, **tile._asdict()
        )  # fmt: skip
        ctx.remade.deliver(out)
        return None, d_sources[-1] if ctx.updated else None, *_vector_grads(partial_sums, *ctx.vectors), *d_sources


def _vectors(query: Tensor | None, key_gain: Tensor | None, gain: Tensor) -> tuple[Tensor, ...]:
    """Any query will do for a single source."""
    return (gain, gain, gain) if query is None or key_gain is None else (query, key_gain, gain)


def _vector_grads(partial_sums: Tensor, query: Tensor | None, key_gain: Tensor, gain: Tensor) -> list[Tensor | None]:
    if query is None:
        return [None, None, *add_gradients([gain], lambda total: total.add_(summed(partial_sums)[1]))]

    def add(query_total: Tensor, key_gain_total: Tensor, gain_total: Tensor) -> None:
        d_product, d_gain = summed(partial_sums)
        torch._foreach_addcmul_([query_total, key_gain_total], [d_product, d_product], [key_gain, query])
        gain_total.add_(d_gain)

    return add_gradients([query, key_gain, gain], add)


def _slots(tensors: Sequence[Tensor | None], filler: Tensor) -> tuple[Tensor, ...]:
    """The tensors as a kernel's argument. It never touches the filler."""
    return *(filler if x is None else x.contiguous() for x in tensors), *[filler] * (-len(tensors) % SLOTS)


@triton.jit
def _pick(slots: tl.tuple, index: tl.tensor) -> tl.tensor:
    """slots[index], for an index that is known only at run time."""
    pointer = slots[0]
    for i in tl.static_range(1, len(slots)):
        pointer = tl.where(index == i, slots[i], pointer)
    return pointer


@triton.jit
def _score(
    source: tl.tensor, query: tl.tensor, stats: tl.tensor, live: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """A source's logit. It is kept for backward, with the source's inverse RMS."""
    scale = inverse_rms(source, eps, WIDTH)
    logit = row_dot(source, query) * scale
    tl.store(stats, logit, live)
    tl.store(stats + 1, scale, live)
    return logit


@triton.jit(do_not_specialize=["tokens", "count", "updated"])
def _mix_forward(
    sources: tl.tuple,
    update: tl.tensor,
    total: tl.tensor,  # the last source + update
    query: tl.tensor,
    key_gain: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,  # [T, 2N + 1]: each source's logit and inverse RMS, then the logits' log-sum-exp
    eps: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    updated: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, inside = locate(tl.program_id(0), tokens, WIDTH, ROWS, COLUMNS)
    at, live = rows * WIDTH + columns, rows < tokens
    stats += rows * (2 * count + 1)
    for i in range(count - 1):
        prefetch(_pick(sources, i), rows, WIDTH, tokens, WIDTH)
    query = load_vector(query, WIDTH, COLUMNS) * load_vector(key_gain, WIDTH, COLUMNS)

    last = load(_pick(sources, count - 1) + at, inside) + load(update + at, inside & (updated != 0))
    last = last.to(total.dtype.element_ty)
    tl.store(total + at, last, inside & (updated != 0))

    mixed = last.to(tl.float32)  # an online softmax, from the last source on
    top = _score(mixed, query, stats + 2 * (count - 1), live, eps, WIDTH)
    mass = tl.full(top.shape, 1.0, tl.float32)
    for i in range(count - 1):
        source = load(_pick(sources, i) + at, inside)
        logit = _score(source, query, stats + 2 * i, live, eps, WIDTH)
        new_top = tl.maximum(top, logit)
        fade, weight = tl.exp(top - new_top), tl.exp(logit - new_top)
        mixed, mass, top = mixed * fade + weight * source, mass * fade + weight, new_top
    mixed *= 1 / mass
    tl.store(stats + 2 * count, top + tl.log(mass), live)
    tl.store(out + at, mixed * inverse_rms(mixed, eps, WIDTH) * load_vector(gain, WIDTH, COLUMNS), inside)


@triton.jit(do_not_specialize=["tokens", "count", "present"])
def _mix_backward(
    sources: tl.tuple,
    so_far: tl.tuple,  # each source's gradient from later mixes
    d_sources: tl.tuple,
    query: tl.tensor,
    key_gain: tl.tensor,
    gain: tl.tensor,
    stats: tl.tensor,
    d_out: tl.tensor,
    out: tl.tensor | None,  # to write again
    d_vectors: tl.tensor,  # [programs, 2, W]: for the query times the key gain, and for the gain
    eps: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    present: tl.tensor,  # bit i: so_far[i] exists
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    query = load_vector(query, WIDTH, COLUMNS) * load_vector(key_gain, WIDTH, COLUMNS)
    d_query, d_gain = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    start, end = own_tiles(tokens, ROWS)
    for tile in range(start, end):
        rows, columns, inside = locate(tile, tokens, WIDTH, ROWS, COLUMNS)
        at, live = rows * WIDTH + columns, rows < tokens
        row_stats = stats + rows * (2 * count + 1)
        if present & 1:
            prefetch(so_far[0], rows, WIDTH, tokens, WIDTH)
        lse = load(row_stats + 2 * count, live)
        d_rows = load(d_out + at, inside, LAST_USE=True)

        mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
        for i in range(count):
            mixed += tl.exp(load(row_stats + 2 * i, live) - lse) * load(_pick(sources, i) + at, inside)
        prefetch(d_out, rows + ROWS, WIDTH, tokens, WIDTH)
        d_mixed, d_gain_rows, normed = norm_gradients(mixed, load_vector(gain, WIDTH, COLUMNS), d_rows, eps, WIDTH)
        if out is not None:
            tl.store(out + at, normed, inside)
        d_gain += d_gain_rows
        mean_d_weight = row_dot(d_mixed, mixed)

        for i in range(count):  # this second read of the sources comes from the cache
            prefetch(_pick(sources, i), rows + ROWS, WIDTH, tokens, WIDTH)
            if (present >> (i + 1)) & 1:
                prefetch(_pick(so_far, i + 1), rows, WIDTH, tokens, WIDTH)
            source = load(_pick(sources, i) + at, inside, LAST_USE=True)
            d_source = load(_pick(so_far, i) + at, inside & ((present >> i) & 1 != 0), LAST_USE=True)
            logit, scale = load(row_stats + 2 * i, live), load(row_stats + 2 * i + 1, live)
            weight = tl.exp(logit - lse)
            # The gradient of query . source. With one source it is 0, not rounding noise that Adam would scale up.
            d_dot = tl.where(count > 1, weight * (row_dot(d_mixed, source) - mean_d_weight) * scale, 0.0)
            d_source += weight * d_mixed + d_dot * query - (d_dot * logit * scale / WIDTH) * source
            tl.store(_pick(d_sources, i) + at, d_source, inside, eviction_policy="evict_first")
            d_query += d_dot * source
    store_vector(d_vectors, 2 * tl.program_id(0), d_query, WIDTH)
    store_vector(d_vectors, 2 * tl.program_id(0) + 1, d_gain, WIDTH)
