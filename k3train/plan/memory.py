"""A rank's peak memory, put together from its share of the parameters and the footprints of its pieces."""

from collections import Counter
from typing import NamedTuple

from k3train.config.activations import Policy
from k3train.config.recipe import Recipe
from k3train.model.weights import Role
from k3train.ops.branches import LANES
from k3train.ops.precision import wide_dtype
from k3train.optim.muon import CHUNK
from k3train.optim.optimizer import FILLS_CARD
from k3train.plan.layout import Layout
from k3train.plan.machines import Machine
from k3train.plan.passes import Pass
from k3train.plan.pieces import Piece
from k3train.plan.trace import Footprint, footprint, tower_footprint

WORKSPACE = 2**25  # cuBLAS keeps one for each thread and stream that calls it


class Memory(NamedTuple):
    """Bytes on the device, by kind."""

    weights: float  # masters, and the copies that are computed with
    gradients: float
    optimiser: float
    gathered: float  # FSDP2's whole weights and gradients
    activations: float = 0  # kept for backward, by all micro-batches in flight
    working: float = 0  # in one layer, the head or the update
    buffers: float = 0  # for the pipeline's hops, and the tokens and experts that travel

    @property
    def total(self) -> float:
        return sum(self)


def resident(recipe: Recipe, layout: Layout, machine: Machine, rank: int) -> Memory:
    """What this pipeline rank needs for its parameters alone."""
    narrow, wide, parallel = machine.dtype.itemsize, wide_dtype(machine.dtype).itemsize, layout.parallel
    pieces = layout.pieces(rank) + layout.towers
    shares = [share for piece in pieces for share in layout.shares(piece)]
    stored = sum(share.stored for share in shares)
    if parallel.engine == "deepspeed":  # its share of the gradient is there twice, and ZeRO-1 keeps the whole too
        part = wide * stored / layout.ranks * (not parallel.offload or not machine.host_memory)
        return Memory(narrow * stored + part, 2 * part + wide * stored * (parallel.zero == 1), 2 * part, 0)
    copies = sum(share.stored for share in shares if share.kind != "vectors" and not share.gathered) * (narrow < wide)
    moments = 2 * stored - sum(share.muon for share in shares) * (recipe.optim.kind == "muon")
    units = {piece: sum(share.gathered for share in layout.shares(piece)) for piece in pieces}
    # In backward, a layer's sharded experts have their gradient in both precisions.
    gathered = (narrow + wide) * max((s.used for s in shares if s.kind == "experts" and s.gathered), default=0)
    if parallel.pp > 1:
        gathered += sum(narrow * share.gathered + wide * share.used for share in shares if share.gathered)
    else:  # the ends stay whole; the next layer arrives and the last one's gradient leaves
        gathered += 2 * narrow * sum(size for piece, size in units.items() if piece.kind != "layer")
        gathered += (2 * narrow + wide) * max(size for piece, size in units.items() if piece.kind == "layer")
    return Memory(wide * stored + narrow * copies, wide * stored, wide * moments, gathered)


def least(recipe: Recipe, layout: Layout, machine: Machine, rank: int, count: int, work: Pass) -> Memory:
    """What it needs in a step of `count` passes even if they save nothing."""
    chunks, tensor = layout.chunks[rank], work.tokens * recipe.model.hidden * machine.dtype.itemsize
    # A hop lives until its backward. torch's interleaved schedule holds all that it sends until the step ends.
    alive = (_in_flight(layout, rank, count) + 1) / len(chunks) + count * (len(chunks) > 1)
    hops = tensor * alive * sum(chunk.received + chunk.sent for chunk in chunks)
    return resident(recipe, layout, machine, rank)._replace(
        buffers=hops + _dispatch(recipe, layout, machine, rank, work)
    )


def peak(recipe: Recipe, layout: Layout, machine: Machine, rank: int, count: int, work: Pass) -> tuple[Memory, float]:
    """All that it needs on the device, and what it puts in the host's memory."""
    memory, chunks = least(recipe, layout, machine, rank, count, work), layout.chunks[rank]
    tensor = work.tokens * recipe.model.hidden * machine.dtype.itemsize
    offload = Policy.parse(work.activations).offload and machine.host_memory > 0
    prints = {piece: footprint(piece, work, machine) for piece in set(layout.pieces(rank))}
    kept = sum(prints[piece].kept for piece in layout.pieces(rank) if piece.kind != "head") / len(chunks)
    stays = tensor * sum(chunk.closed for chunk in chunks) / len(chunks) if offload else kept
    in_flight = _in_flight(layout, rank, count)
    top = (in_flight - 1) * stays + max(_top(chunk.pieces, prints, stays if offload else None) for chunk in chunks)
    activations, between = min(top, in_flight * stays), _update(recipe, layout, machine, rank)
    for tower in layout.towers:  # it runs before and after the passes, and `keep` holds its last pass through them
        seeing = tower_footprint(tower, recipe.run.patches, machine)
        held = seeing.kept * (work.activations == "keep")
        top, activations, between = top + held, activations + held, max(between, seeing.peak)
    working = max(top, between - memory.gathered) - activations
    working += WORKSPACE * (2 + (2 + LANES) * work.alone) * machine.kernels
    return memory._replace(activations=activations, working=working), in_flight * max(kept - stays, 0)


def unshared(recipe: Recipe, layout: Layout, machine: Machine, work: Pass) -> float:
    """Beside the peak. A CUDA graph holds its memory between replays, and lends none to eager work or other streams."""
    if not (machine.kernels and work.alone and Policy.parse(work.activations).replayable):
        return 0
    towers = [tower_footprint(tower, recipe.run.patches, machine) for tower in layout.towers]
    seeing = sum(tower.peak - tower.kept * (work.activations == "keep") for tower in towers)
    if layout.ranks > 1:  # the update has collectives, so it is eager too
        return max(seeing, _update(recipe, layout, machine, 0))
    buckets: Counter[Role] = Counter()  # the small ones are updated on streams of their own
    for piece in layout.pieces(0) + layout.towers:
        for parameter in piece.declared:
            buckets[parameter.role] += parameter.shape.numel()
    return seeing + sum((10 if role.block else 4) * size for role, size in buckets.items() if size < FILLS_CARD)


def _in_flight(layout: Layout, rank: int, count: int) -> int:
    """The most forwards of a pipeline stage that await their backward on this rank, in torch's schedules."""
    depth, stages = layout.parallel.pp, layout.parallel.interleave
    later = depth - 1 - rank
    return min(count * stages, 1 + (later if stages == 1 else (stages - 1) * depth + 2 * later))


def _top(pieces: list[Piece], prints: dict[Piece, Footprint], staying: float | None) -> float:
    """A piece works on top of all that those before it keep; or, if that is offloaded, of the prefetched one's."""
    top = before = last = 0.0
    for piece in pieces:
        top = max(top, prints[piece].peak + (before if staying is None else staying + last))
        before, last = before + prints[piece].kept, prints[piece].kept
    return top


def _update(recipe: Recipe, layout: Layout, machine: Machine, rank: int) -> float:
    """AdamW scales a copy of a bucket's gradient. Muon has a bucket's direction, and works on a chunk of it."""
    shares = [share for piece in layout.pieces(rank) for share in layout.shares(piece)]
    muon: Counter[str] = Counter()
    for share in shares:  # the owners of sharded or replicated blocks hold further copies
        muon[share.kind] += share.muon * (recipe.optim.kind == "muon")
    adamw = sum(share.stored for share in shares) - muon.total()
    if layout.parallel.engine == "deepspeed":
        adamw //= layout.ranks
    bucket = max(muon["matrices"], muon["experts"] * 2 // 3)
    copies = 1 if layout.ranks == layout.parallel.pp else 3
    narrow, wide = machine.dtype.itemsize, wide_dtype(machine.dtype).itemsize
    return max(wide * adamw, narrow * (copies * bucket + 4 * min(bucket, CHUNK)))


def _dispatch(recipe: Recipe, layout: Layout, machine: Machine, rank: int, work: Pass) -> float:
    """Tokens and their gradients each have a buffer, and pass through three more. Slots have wide gradients."""
    model, parallel, narrow = recipe.model, layout.parallel, machine.dtype.itemsize
    if parallel.ep == 1 or not any(piece.routes for piece in layout.pieces(rank)):
        return 0
    symmetric = parallel.transport == "symmetric"
    copies = (
        min(model.top_k if parallel.balanced else parallel.ep, parallel.ep) if symmetric else layout.copies(model.top_k)
    )
    tokens = min(Policy.parse(work.activations).segment or work.tokens, work.tokens)
    slots = 3 * model.routed_width * model.expert_width * model.experts // parallel.ep * parallel.balanced
    wide = wide_dtype(machine.dtype).itemsize * (1 + symmetric)
    return 4 * tokens * copies * model.routed_width * narrow + slots * (narrow + wide)
