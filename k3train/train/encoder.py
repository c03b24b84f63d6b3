"""Runs the vision tower apart from the language model: forward before a step's micro-batches, and backward after them.

Every rank holds the tower, whatever its place in the layout. An item is decoded by one of the ranks that read its
row, encoded by whichever rank evens out the patches, and its visual tokens go to the first pipeline stage.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from k3train.config.recipe import RunConfig
from k3train.data.arrays import groups, ranges
from k3train.model.stack import VISUAL
from k3train.model.vision import Vision, recomputed
from k3train.parallel.images import balanced_ranks, deliver
from k3train.parallel.mesh import Mesh
from k3train.train.batches import MicroBatch, visual_tokens


@contextmanager
def encoded(
    vision: Vision | None, micros: Sequence[MicroBatch], mesh: Mesh, run: RunConfig
) -> Iterator[Sequence[Tensor | None]]:
    """For each micro-batch, its visual tokens on this rank. On leaving, their gradients go back through the tower."""
    if vision is None:
        yield [None] * len(micros)
        return
    visual = _shared_out(vision, micros, mesh, run.patches)
    counts = [int((m.context.shard(m.columns[0]) == VISUAL).sum()) * (mesh.pipeline.rank == 0) for m in micros]
    leaves = [part.detach() for part in visual.split(counts)]
    if not visual.requires_grad:
        yield leaves
        return
    grad = torch.zeros_like(visual)
    for leaf, part in zip(leaves, grad.split(counts), strict=True):
        leaf.requires_grad_().grad = part
    yield leaves
    visual.backward(grad)


def _shared_out(vision: Vision, micros: Sequence[MicroBatch], mesh: Mesh, most_patches: int) -> Tensor:
    world, context = mesh.world, micros[0].context.group
    # A row's first rank speaks for all that read it, so each item is listed once, and in one order on every rank.
    speaks = mesh.pipeline.rank == context.rank == 0
    tables = world.collect(np.concatenate([micro.pictures.table[: None if speaks else 0] for micro in micros]))
    table, speakers = np.concatenate(tables), np.repeat(np.arange(world.size), [len(table) for table in tables])
    grids, starts, decoders = table["grid"], table["start"], table["decoder"]
    patches, tokens = grids.prod(1), visual_tokens(grids)
    encoders, shard = balanced_ranks(patches, world.size), micros[0].columns.shape[1] // context.size

    def homes(items: np.ndarray) -> np.ndarray:
        """The rank that embeds each of these items' tokens. An item may lie across the shards of a row."""
        return speakers[items].repeat(tokens[items]) + ranges(starts[items], tokens[items]) // shard

    decoded, mine, wanted = decoders == world.rank, encoders == world.rank, speakers == world.rank - context.rank
    pixels = torch.cat([micro.pictures.pixels.to(mesh.device, non_blocking=True) for micro in micros])
    pixels = deliver(pixels, encoders[decoded].repeat(patches[decoded]), decoders[mine].repeat(patches[mine]), world)
    made = encode(vision, pixels, grids[mine], most_patches, keep_last=micros[0].activations == "keep")
    return deliver(made, homes(mine), encoders[wanted].repeat(tokens[wanted])[homes(wanted) == world.rank], world)


def encode(vision: Vision, pixels: Tensor, grids: np.ndarray, most_patches: int, keep_last: bool = False) -> Tensor:
    """The visual tokens of uint8 pixels, a pass at a time. Backward runs each pass again, unless it was kept."""

    def one_pass(pixels: Tensor, grids: Tensor) -> Tensor:
        return vision(pixels.to(vision.tower.gain.dtype) / 127.5 - 1, grids, lean=len(pixels) > most_patches)

    passes = [torch.from_numpy(grids[items]) for items in groups(grids.prod(1), most_patches)]
    made = [
        one_pass(part, grids) if keep_last and grids is passes[-1] else recomputed(one_pass, part, grids)
        for part, grids in zip(pixels.split([int(grids.prod(1).sum()) for grids in passes]), passes, strict=True)
    ]
    # With this, a rank that has no item still has a backward pass, in which it joins the others' exchange.
    nothing = vision.projector.down.new_empty(0, len(vision.projector.down), requires_grad=True)
    return torch.cat([nothing, *made])


class Slot:
    """A CUDA graph reads its visual tokens from one place, and leaves their gradient in one place."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        self.tokens = like.new_zeros(tokens, like.shape[1], requires_grad=True)
        self.tokens.grad = self.grad = torch.zeros_like(self.tokens)

    @contextmanager
    def holding(self, visual: Tensor | None) -> Iterator[Tensor]:
        assert visual is not None and visual.grad is not None
        self.tokens.detach()[: len(visual)] = visual.detach()
        yield self.tokens
        visual.grad.copy_(self.grad[: len(visual)])
        self.grad[: len(visual)] = 0
