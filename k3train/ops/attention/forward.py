"""The forward kernel: an online softmax over each block of queries' keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3train.ops.attention.reference import KeyRanges
from k3train.ops.attention.tiles import (
    Blocks,
    Steps,
    blocks,
    dot_parts,
    load_block,
    load_step,
    own_and_shared,
    parts,
    store_block,
    tiles_for,
)
from k3train.ops.attention.walk import FLOOR, LN2, hide, plan


def forward(q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor | None, ranges: KeyRanges) -> tuple[Tensor, Tensor]:
    queries, heads, width = q.shape
    out, lse = q.new_empty(queries, heads, v.shape[2]), q.new_empty(heads, queries, dtype=torch.float32)
    tile = tiles_for(k, v, shared_key).forward
    tensors = parts(*own_and_shared(q, k)), blocks(out), *map(tile.steps, (k, shared_key, v)), lse
    tile.launch(_attention_forward, queries, heads, *tensors, ranges.first, ranges.last, width**-0.5)
    return out, lse


@triton.jit(do_not_specialize=["queries", "together"])
def _attention_forward(
    q: tl.tuple,
    out: Blocks,
    k: "Steps",
    k_shared: "Steps",
    v: "Steps",
    lse: tl.tensor,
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
    q_tiles = [load_block(part, block) for part in q]

    top, mass = tl.full((BLOCK,), FLOOR, tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, out.width), tl.float32)
    for key in range(start, end, STEP):
        k_tiles, v_tile = load_step(k, k_shared, v, head, key, end, STEP)
        dots = hide(dot_parts(q_tiles, k_tiles), key, bounds)
        new_top = tl.maximum(top, tl.max(dots, 1) * (scale / LN2))
        weights, fade = tl.exp2(dots * (scale / LN2) - new_top[:, None]), tl.exp2(top - new_top)
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
        total = tl.dot(weights.to(v_tile.dtype), v_tile, total * fade[:, None])

    store_block(out, block, total * (1 / tl.where(mass == 0, 1, mass))[:, None])
    tl.store(lse + head.to(tl.int64) * queries + query + tl.arange(0, BLOCK), (top + tl.log2(mass)) * LN2, live)
