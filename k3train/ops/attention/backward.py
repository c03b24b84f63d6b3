"""The backward kernels: one for the queries, then one for the keys and values.

Both recompute the weights. A single kernel would not, but its three sums do not fit in registers at 192 + 128
channels, and it would add up the queries' gradient with atomics, in no fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.attention.reference import KeyRanges
from k3train.ops.attention.tiles import (
    FLOOR,
    LN2,
    add_products,
    describe,
    dot_parts,
    hide,
    load,
    load_parts,
    own_and_shared,
    parts,
    place,
    store,
    store_parts,
    tiles_for,
    walk,
)

ALIGN = tl.constexpr(4)  # a tile of fp32 statistics starts on a multiple of 16 bytes


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shared_key: Tensor | None,
    ranges: KeyRanges,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, k and v, and each head's of the shared key."""
    (queries, heads, width), keys = q.shape, len(k)
    tiles, scale = tiles_for(k, v, shared_key), width**-0.5
    d_q, d_k, d_v = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)
    d_shared = None if shared_key is None else k.new_empty(keys, heads, shared_key.shape[2])
    stats = lse.new_empty(2 * heads, queries + -queries % ALIGN.value)[:, :queries]

    tile = tiles.d_queries
    blocks = describe(tile.block, *own_and_shared(q, k), *own_and_shared(d_q, k), out, d_out)
    steps = describe(tile.step, k, shared_key, v)
    tile.launch(_attention_d_queries, queries, heads, *blocks, *steps, lse, stats, ranges.first, ranges.last, scale)

    tile = tiles.d_keys
    blocks = describe(tile.block, k, shared_key, v, d_k, d_shared, d_v)
    steps = [*describe(tile.step, *own_and_shared(q, k), d_out), TensorDescriptor.from_tensor(stats, [1, tile.step])]
    tile.launch(_attention_d_keys, keys, heads, *blocks, *steps, *_query_ranges(ranges, keys), scale)
    return d_q, d_k, d_v, d_shared


def _query_ranges(ranges: KeyRanges, keys: int) -> list[Tensor]:
    """The queries that see each key: from the first range that ends past it to the first that starts past it."""
    key = torch.arange(keys, dtype=torch.int32, device=ranges.first.device)
    return [torch.searchsorted(bound, key, right=True, out_int32=True) for bound in (ranges.last, ranges.first)]


@triton.jit(do_not_specialize=["queries", "together"])
def _attention_d_queries(
    q: tl.tensor_descriptor,
    q_shared: tl.tensor_descriptor,
    d_q: tl.tensor_descriptor,
    d_q_shared: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    k_shared: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    lse: tl.tensor,
    stats: tl.tensor,  # [2H, Q], written for the next kernel: each head's `shift`, then its `mean`
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    together: tl.tensor,
) -> None:
    BLOCK: tl.constexpr = q.block_shape[1]
    STEP: tl.constexpr = k.block_shape[1]
    head, query = place(queries, together, BLOCK, BACKWARDS=True)
    start, end, bounds = walk(first, last, query, queries, BLOCK)
    rows = query + tl.arange(0, BLOCK)
    shift = tl.maximum(tl.load(lse + head.to(tl.int64) * queries + rows, rows < queries, other=0.0) / LN2, FLOOR)
    d_out_tile = load(d_out, head, query)
    mean = tl.sum(d_out_tile.to(tl.float32) * load(out, head, query), 1)  # of the weights' gradients, by weight
    stride = tl.cdiv(queries, ALIGN).to(tl.int64) * ALIGN
    tl.store(stats + 2 * head * stride + rows, shift, rows < queries)
    tl.store(stats + (2 * head + 1) * stride + rows, mean, rows < queries)

    q_tiles = load_parts(parts(q, q_shared), head, query)
    d_q_tiles = [tl.zeros(tile.shape, tl.float32) for tile in q_tiles]
    for key in range(start, end, STEP):
        k_tiles, v_tile = load_parts(parts(k, k_shared), head, key), load(v, head, key)
        dots = hide(dot_parts(q_tiles, k_tiles), key, bounds)
        d_weights = tl.dot(d_out_tile, v_tile.T)
        d_logits = tl.exp2(dots * (scale / LN2) - shift[:, None]) * (d_weights - mean[:, None])
        d_q_tiles = add_products(d_q_tiles, d_logits.to(k.dtype), k_tiles)
    store_parts(parts(d_q, d_q_shared), head, query, d_q_tiles, scale)


@triton.jit(do_not_specialize=["keys", "together"])
def _attention_d_keys(
    k: tl.tensor_descriptor,
    k_shared: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_k: tl.tensor_descriptor,
    d_k_shared: tl.tensor_descriptor,
    d_v: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    q_shared: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    stats: tl.tensor_descriptor,
    first: tl.tensor,  # of the queries that see each key
    last: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    together: tl.tensor,
) -> None:
    """Works on transposed logits, [keys, queries], which feed the next products straight from registers."""
    BLOCK: tl.constexpr = k.block_shape[1]
    STEP: tl.constexpr = q.block_shape[1]
    head, key = place(keys, together, BLOCK, BACKWARDS=False)
    start, end, bounds = walk(first, last, key, keys, BLOCK)
    k_tiles, v_tile = load_parts(parts(k, k_shared), head, key), load(v, head, key)
    d_k_tiles, d_v_tile = [tl.zeros(tile.shape, tl.float32) for tile in k_tiles], tl.zeros(v_tile.shape, tl.float32)
    for query in range(start // ALIGN * ALIGN, end, STEP):
        q_tiles, d_out_tile = load_parts(parts(q, q_shared), head, query), load(d_out, head, query)
        dots = hide(dot_parts(k_tiles, q_tiles), query, bounds)
        weights = tl.exp2(dots * (scale / LN2) - stats.load([2 * head, query]))  # loaded any sooner, it would spill
        d_v_tile = tl.dot(weights.to(q.dtype), d_out_tile, d_v_tile)
        d_logits = weights * (tl.dot(v_tile, d_out_tile.T) - stats.load([2 * head + 1, query]))
        d_k_tiles = add_products(d_k_tiles, d_logits.to(q.dtype), q_tiles)
    store(d_v, head, key, d_v_tile)
    store_parts(parts(d_k, d_k_shared), head, key, d_k_tiles, scale)
