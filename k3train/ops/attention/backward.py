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
    Blocks,
    Steps,
    add_products,
    blocks,
    dot_parts,
    load_block,
    load_step,
    own_and_shared,
    parts,
    store_block,
    store_parts,
    tiles_for,
)
from k3train.ops.attention.walk import FLOOR, LN2, hide, plan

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
    kept = parts(*own_and_shared(q, k)), parts(*own_and_shared(d_q, k)), blocks(out), blocks(d_out)
    steps = [*map(tile.steps, (k, shared_key, v))]
    tile.launch(_attention_d_queries, queries, heads, *kept, *steps, lse, stats, ranges.first, ranges.last, scale)

    tile = tiles.d_keys
    kept = parts(k, shared_key), parts(d_k, d_shared), blocks(v), blocks(d_v)
    steps = [*map(tile.steps, (*own_and_shared(q, k), d_out)), TensorDescriptor.from_tensor(stats, [1, tile.step])]
    tile.launch(_attention_d_keys, keys, heads, *kept, *steps, *_query_ranges(ranges, keys), scale)
    return d_q, d_k, d_v, d_shared


def _query_ranges(ranges: KeyRanges, keys: int) -> list[Tensor]:
    """The queries that see each key: from the first range that ends past it to the first that starts past it."""
    key = torch.arange(keys, dtype=torch.int32, device=ranges.first.device)
    return [torch.searchsorted(bound, key, right=True, out_int32=True) for bound in (ranges.last, ranges.first)]


@triton.jit(do_not_specialize=["queries", "together"])
def _attention_d_queries(
    q: tl.tuple,
    d_q: tl.tuple,
    out: Blocks,
    d_out: Blocks,
    k: "Steps",
    k_shared: "Steps",
    v: "Steps",
    lse: tl.tensor,
    stats: tl.tensor,  # [2H, Q], written for the next kernel: each head's `shift`, then its `mean`
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    together: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    block, start, end, bounds = plan(first, last, queries, together, BLOCK, FROM_END=True)
    head, query, live = block
    rows = query + tl.arange(0, BLOCK)
    shift = tl.maximum(tl.load(lse + head.to(tl.int64) * queries + rows, live, other=0.0) / LN2, FLOOR)
    q_tiles, d_out_tile = [load_block(part, block) for part in q], load_block(d_out, block)
    mean = tl.sum(d_out_tile.to(tl.float32) * load_block(out, block), 1)  # the weighted mean of d_weights
    stride = tl.cdiv(queries, ALIGN).to(tl.int64) * ALIGN
    tl.store(stats + 2 * head * stride + rows, shift, live)
    tl.store(stats + (2 * head + 1) * stride + rows, mean, live)

    d_q_tiles = [tl.zeros(tile.shape, tl.float32) for tile in q_tiles]
    for key in range(start, end, STEP):
        k_tiles, v_tile = load_step(k, k_shared, v, head, key, end, STEP)
        dots = hide(dot_parts(q_tiles, k_tiles), key, bounds)
        d_weights = tl.dot(d_out_tile, v_tile.T)
        d_logits = tl.exp2(dots * (scale / LN2) - shift[:, None]) * (d_weights - mean[:, None])
        d_q_tiles = add_products(d_q_tiles, d_logits.to(v_tile.dtype), k_tiles)
    store_parts(d_q, block, d_q_tiles, scale)


@triton.jit(do_not_specialize=["keys", "together"])
def _attention_d_keys(
    k: tl.tuple,
    d_k: tl.tuple,
    v: Blocks,
    d_v: Blocks,
    q: "Steps",
    q_shared: "Steps",
    d_out: "Steps",
    stats: tl.tensor_descriptor,
    first: tl.tensor,  # of the queries that see each key
    last: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    together: tl.tensor,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Works on transposed logits, [keys, queries], which feed the next products straight from registers.

    The sums leave few registers, so each statistic is loaded where it is used, and d_weights comes after d_v.
    """
    block, start, end, bounds = plan(first, last, keys, together, BLOCK, FROM_END=False)
    head = block[0]
    k_tiles, v_tile = [load_block(part, block) for part in k], load_block(v, block)

    d_k_tiles, d_v_tile = [tl.zeros(tile.shape, tl.float32) for tile in k_tiles], tl.zeros(v_tile.shape, tl.float32)
    for query in range(start // ALIGN * ALIGN, end, STEP):
        q_tiles, d_out_tile = load_step(q, q_shared, d_out, head, query, end, STEP)
        dots = hide(dot_parts(k_tiles, q_tiles), query, bounds)
        weights = tl.exp2(dots * (scale / LN2) - stats.load([2 * head, query]))
        d_v_tile = tl.dot(weights.to(v_tile.dtype), d_out_tile, d_v_tile)
        d_weights = tl.dot(v_tile, d_out_tile.T)
        d_logits = weights * (d_weights - stats.load([2 * head + 1, query]))
        d_k_tiles = add_products(d_k_tiles, d_logits.to(v_tile.dtype), q_tiles)
    store_block(d_v, block, d_v_tile)
    store_parts(d_k, block, d_k_tiles, scale)
