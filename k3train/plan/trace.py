"""What a piece of the model keeps and works in. It is measured, so it follows the kernels and the policies."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from k3train.config.activations import Policy
from k3train.data.media.pixels import MERGE, PATCH
from k3train.model.attnres import Residuals
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.ops.dispatch import Path, forced
from k3train.plan.machines import Machine
from k3train.plan.meta import META, measuring, meta_batch, on_meta
from k3train.plan.passes import Pass
from k3train.plan.pieces import Piece
from k3train.plan.stages import cut_before

SEATS = 64  # stands for the experts of any rank that has only some: their number decides nothing but padding
MOST_SEGMENTS = 32  # that are traced. Memory for more is scaled up, so that no row takes long to plan.


class Footprint(NamedTuple):
    """In bytes, beyond what was there before the piece's forward."""

    kept: float  # from its forward to its backward
    peak: float  # in either


def footprint(piece: Piece, work: Pass, machine: Machine) -> Footprint:
    """With nothing offloaded."""
    size, policy = machine.dtype.itemsize, Policy.parse(work.activations)
    if piece.kind == "embedding":  # autograd makes the whole table's gradient, and then a wide copy
        hidden = work.tokens * piece.config.hidden * size
        return Footprint(hidden, 2 * hidden + piece.declared[0].shape.numel() * (size + 4))
    if not machine.kernels:
        return _on_references(piece, work, max(size, 4))
    traced = work._replace(
        tokens=min(work.tokens, MOST_SEGMENTS * (policy.segment or work.tokens)),
        activations=work.activations.removesuffix("offload").removesuffix("+") or "keep",
        alone=work.alone and policy.replayable,
    )
    return Footprint(*(size * work.tokens / traced.tokens for size in _traced(piece, traced, machine.path)))


def tower_footprint(piece: Piece, patches: int, machine: Machine) -> Footprint:
    if machine.kernels:
        return _traced_tower(piece, patches)
    v = piece.config.vision
    kept = patches * v.layers * (6 * v.hidden + 8 * v.heads * v.head_dim + 2 * v.mlp_width) * 4
    return Footprint(kept, 1.1 * kept)


@cache
def _traced(piece: Piece, work: Pass, path: Path) -> Footprint:
    config = replace(piece.config, experts=min(SEATS, piece.config.experts)) if work.split else piece.config
    part, is_head = K3(config, range(piece.index, piece.index + 1)), piece.kind == "head"
    on_meta(part, work)
    if is_head:
        part.layers.clear()
    ids, packing = meta_batch(work)
    # Its inputs are no leaves, so they are freed unless something saves them. A recomputed layer hands on no update.
    seed = torch.empty((), dtype=torch.bfloat16, device=META, requires_grad=True).expand(work.tokens, config.hidden)
    sources, policy = cut_before(piece.index + is_head, config).tensors, Policy.parse(work.activations)
    updated = piece.index > 0 and not is_head and not policy.recompute
    with forced(path), measuring(part, work) as live:
        stack = Residuals(tuple(seed.clone() for _ in range(sources)), seed.clone() if updated else None)
        before, _saved_by_the_layer_before = live.now, () if policy.fp8 else stack.sources
        if is_head:
            loss = part(ids, ids, packing, sources=stack.sources)
            after = live.now
        else:
            stack = part.layers[str(piece.index)](stack, packing)
            after = live.now
            loss = sum((1 * x).sum() for x in stack.settled())  # the product gives each a whole gradient
        del stack
        loss.backward()
    return Footprint(after - before, live.peak - before)


@cache
def _traced_tower(piece: Piece, patches: int) -> Footprint:
    vision, work = Vision(piece.config.vision, piece.config.hidden), Pass(patches, patches)
    on_meta(vision, work)
    grids = torch.tensor([[1, MERGE, MERGE * -(-patches // MERGE**2)]])
    with measuring(vision, work) as live:
        visual = vision(torch.empty(int(grids.prod()), 3, PATCH, PATCH, device=META), grids)
        kept = live.now
        visual.sum().backward()
    return Footprint(kept, live.peak)


def _on_references(piece: Piece, work: Pass, size: int) -> Footprint:
    """The reference ops read their inputs' values, so they cannot be traced. These multiples were found on a CPU."""
    c, policy = piece.config, Policy.parse(work.activations)
    head = size * (8 * work.tokens + 2 * c.vocab) * c.hidden * (piece.kind == "head")
    if not piece.mixer:
        return Footprint(0, head)
    mixer = 50 * c.kda_heads * c.kda_dim if piece.mixer == "K" else 8 * c.mla_heads * (c.key_dim + c.shared_key_dim)
    ffn = 10 * (c.top_k + c.shared_experts) * c.expert_width if piece.routes else 7 * c.dense_width
    token = size * (8 * c.hidden + mixer + ffn)
    kept = work.tokens * size * (c.hidden + c.mla_heads * c.value_dim * (piece.mixer == "M"))
    if not policy.recompute:
        return Footprint(work.tokens * token, head + 1.1 * work.tokens * token)
    return Footprint(kept, head + kept + 1.1 * min(policy.segment or work.tokens, work.tokens) * token)
