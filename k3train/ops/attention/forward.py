"""The forward kernel: an online softmax over each block of queries' keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.attention.reference import KeyRanges
from k3train.ops.attention.tiles import (
    FLOOR,
    LN2,
    describe,
    dot_parts,
    hide,
    load,
    load_parts,
    own_and_shared,
    parts,
    place,
    store,
    tiles_for,
    walk,
)


def forward(q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor | None, ranges: KeyRanges) -> tuple[Tensor, Tensor]:
    queries, heads, width = q.shape
    out, lse = q.new_empty(queries, heads, v.shape[2]), q.new_empty(heads, queries, dtype=torch.float32)
    tile = tiles_for(k, v, shared_key).forward
    blocks, steps = describe(tile.block, *own_and_shared(q, k), out), describe(tile.step, k, shared_key, v)
    tile.launch(_attention_forward, queries, heads, *blocks, *steps, lse, ranges.first, ranges.last, width**-0.5)
    return out, lse


@triton.jit(do_not_specialize=["queries", "together"])
def _attention_forward(
    q: tl.tensor_descriptor,
    q_shared: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    k_shared: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    lse: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    scale: tl.tensor,
    queries: tl.tensor,
    together: tl.tensor,
) -> None:
    BLOCK: tl.constexpr = q.block_shape[1]
    STEP: tl.constexpr = k.block_shape[1]
    VALUES: tl.constexpr = v.block_shape[2]
    head, query = place(queries, together, BLOCK, BACKWARDS=True)
    start, end, bounds = walk(first, last, query, queries, BLOCK)
    q_tiles = load_parts(parts(q, q_shared), head, query)

    top, mass = tl.full((BLOCK,), FLOOR, tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, VALUES), tl.float32)
    for key in range(start, end, STEP):
        k_tiles, v_tile = load_parts(parts(k, k_shared), head, key), load(v, head, key)
        dots = hide(dot_parts(q_tiles, k_tiles), key, bounds)
        new_top = tl.maximum(top, tl.max(dots, 1) * (scale / LN2))
        weights, fade = tl.exp2(dots * (scale / LN2) - new_top[:, None]), tl.exp2(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v.dtype), v_tile, total * fade[:, None])

    store(out, head, query, total * (1 / tl.where(mass == 0, 1, mass))[:, None])
    rows = query + tl.arange(0, BLOCK)
    tl.store(lse + head.to(tl.int64) * queries + rows, (top + tl.log2(mass)) * LN2, rows < queries)
