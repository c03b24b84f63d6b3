"""A step's traffic and time. Compute follows rates measured on one H100; no link's rate has been measured."""

from collections import Counter
from typing import NamedTuple

from k3train.config.activations import Policy
from k3train.config.recipe import Recipe
from k3train.ops.precision import wide_dtype
from k3train.plan.layout import Layout
from k3train.plan.machines import H100, NODE, Machine
from k3train.plan.passes import Pass
from k3train.plan.pieces import Piece

PRODUCTS, ATTENTION, LINKS = 0.55, 0.41, 0.8  # the shares of their peaks that these reach
# Seconds on an H100 of work that memory bounds: for a token and a channel, for a layer, and for a parameter.
KDA, DEPTH_MIX, SMALL_KERNELS, UPDATE = 57e-12, 12e-12, 1e-3, 17e-12
LAUNCHES = 13e-3  # seconds that the host takes over a recomputed layer, or a segment of one
LOANS = 2  # experts that a rank borrows in a layer


class Traffic(NamedTuple):
    """Bytes that a rank sends in a step, by axis."""

    data: float  # gradients and Muon's blocks, between replicas
    shard: float
    ep: float
    cp: float
    pp: float


class Speed(NamedTuple):
    """Of the slowest pipeline rank."""

    seconds: float  # of a step
    bubble: float  # the share of the passes' time in which it waits for the pipeline to fill and drain
    traffic: Traffic


def speed(recipe: Recipe, layout: Layout, machine: Machine, count: int, work: Pass) -> Speed:
    """Each row is taken to be one document, which makes attention its dearest."""
    parallel, model, narrow = layout.parallel, recipe.model, machine.dtype.itemsize
    policy = Policy.parse(work.activations)
    pieces = {piece for rank in layout.chunks for chunk in rank for piece in chunk.pieces}
    compute = {piece: _compute(piece, work, policy, machine) for piece in pieces}
    sent = {
        piece: (_to_experts(piece, layout, work, policy) * narrow, _to_context(piece, work, policy, narrow))
        for piece in pieces
    }
    rates = _rate(machine, parallel.ep), _rate(machine, work.cp)
    cost = {piece: compute[piece] + sent[piece][0] / rates[0] + sent[piece][1] / rates[1] for piece in pieces}
    rank = max(range(parallel.pp), key=lambda rank: sum(cost[piece] for piece in layout.pieces(rank)))
    mine = Counter(layout.pieces(rank))
    hops = sum(chunk.received + chunk.sent for chunk in layout.chunks[rank]) * work.tokens * model.hidden * narrow
    each = sum(n * cost[piece] for piece, n in mine.items()) + hops / _rate(machine, layout.ranks)
    (shard, shard_seconds), (data, data_seconds), update = _parameters(
        recipe, layout, machine, mine + Counter(layout.towers)
    )
    if parallel.pp == 1:  # FSDP2 then works in every pass, behind the compute
        each, shard, shard_seconds = max(each, shard_seconds), count * shard, 0
    waits = (parallel.pp - 1) / parallel.interleave
    ep, cp = (count * sum(n * sent[piece][axis] for piece, n in mine.items()) for axis in (0, 1))
    seconds = (count + waits) * each + shard_seconds + data_seconds + update
    return Speed(seconds, waits / (count + waits), Traffic(data, shard, ep, cp, count * hops))


def _compute(piece: Piece, work: Pass, policy: Policy, machine: Machine) -> float:
    c, slower = piece.config, H100.bandwidth / machine.bandwidth
    products = work.tokens * piece.counts.token_flops / (PRODUCTS * machine.flops)
    if not piece.mixer:
        return products
    segments = -(-work.tokens // (policy.segment or work.tokens))
    kda = KDA * c.kda_heads * c.kda_dim * (piece.mixer == "K") * (2.2 if segments > 1 and work.cp > 1 else 1)
    tokenwise = products + slower * work.tokens * (kda + 2 * DEPTH_MIX * c.hidden) + SMALL_KERNELS * segments
    attention = work.tokens * work.row / 2 * piece.counts.pair_flops / (ATTENTION * machine.flops)
    tokenwise *= 1 + policy.recompute / 3 + policy.fp8 / 12
    launching = LAUNCHES * segments * (2 + policy.recompute) / 3 * (not (work.alone and policy.replayable))
    seconds = max(tokenwise, launching) * (1 + policy.offload / 20) + attention
    # Without recomputation a layer keeps about this much, which goes to the host and back.
    kept = 2 * (4 * c.hidden + 6 * c.kda_heads * c.kda_dim + 2 * (c.top_k + c.shared_experts) * c.expert_width)
    return max(seconds, 2 * work.tokens * kept / machine.host_link * (policy.offload and not policy.recompute))


def _to_experts(piece: Piece, layout: Layout, work: Pass, policy: Policy) -> float:
    """Elements. Forward sends latents and gets sums. Backward sends both again, and gets the latents' gradients."""
    c, ep = piece.config, layout.parallel.ep
    if ep == 1 or not piece.routes:
        return 0
    tokens = work.tokens * layout.copies(c.top_k) * (ep - 1) / ep * c.routed_width
    loans = min(LOANS, c.experts // ep) * 3 * c.routed_width * c.expert_width * layout.parallel.balanced
    return (5 + 2 * policy.recompute) * tokens + (4 + policy.recompute) * loans


def _to_context(piece: Piece, work: Pass, policy: Policy, narrow: int) -> float:
    """KDA's affine maps go to all; so do MLA's compressed keys, and its queries and outputs change hands."""
    c, others = piece.config, work.cp - 1
    if piece.mixer == "K":
        return (2 + policy.recompute) * others * 2 * c.kda_heads * c.kda_dim**2 * 4
    each = others * (c.kv_rank + c.shared_key_dim) + others / work.cp * (c.q_rank + c.mla_heads * c.value_dim)
    return 2 * work.tokens * each * narrow * (piece.mixer == "M")


def _parameters(
    recipe: Recipe, layout: Layout, machine: Machine, pieces: Counter[Piece]
) -> tuple[tuple[float, float], tuple[float, float], float]:
    """Bytes and seconds of one round of FSDP2, the same of the replicas' sums, and the seconds of the update."""
    narrow, wide, model = machine.dtype.itemsize, wide_dtype(machine.dtype).itemsize, recipe.model
    gathers = 2 if layout.parallel.pp == 1 else 1
    newton_schulz = 30 * min(model.expert_width, model.routed_width) / (PRODUCTS * machine.flops)
    shard = shard_seconds = data = data_seconds = update = 0.0
    for piece, n in pieces.items():
        for share in layout.shares(piece):
            muon = n * share.muon * (recipe.optim.kind == "muon")
            moved = n * share.gathered * (1 - 1 / share.shards) * (gathers * narrow + wide)
            summed = (2 * wide * n * share.stored + narrow * muon) * (1 - 1 / share.replicas)
            shard, data = shard + moved, data + summed
            shard_seconds += moved / _ring_rate(machine, share.shards, share.split)
            data_seconds += summed / _ring_rate(machine, share.replicas, share.split * share.shards)
            update += n * share.stored * UPDATE * H100.bandwidth / machine.bandwidth
            update += muon * newton_schulz / share.replicas
    return (shard, shard_seconds), (data, data_seconds), update


def _rate(machine: Machine, ranks: int) -> float:
    """Of an all-to-all between this many consecutive ranks."""
    abroad = max(1 - NODE / ranks, 0)
    return LINKS / max(1 / machine.link, abroad / machine.network)


def _ring_rate(machine: Machine, size: int, stride: int) -> float:
    """A ring that leaves its node has the adapters of all its members there."""
    return LINKS * min(
        machine.link, machine.link if size * stride <= NODE else machine.network * max(NODE // stride, 1)
    )
