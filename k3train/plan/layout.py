"""What a layout gives each rank, whatever the curriculum stage: its pieces, and its share of their parameters."""

import math
from functools import cache
from typing import NamedTuple

from k3train.config.recipe import Recipe
from k3train.parallel.config import ParallelConfig
from k3train.parallel.group import Group
from k3train.parallel.pipeline import Pipeline
from k3train.plan.pieces import Piece, pieces_of
from k3train.plan.stages import cut_before, stage_spans


class Share(NamedTuple):
    """Of a piece's parameters that lie alike over the ranks. Sizes are in elements, on the rank that has the most."""

    kind: str  # vectors, matrices or experts
    stored: int
    muon: int  # of those stored, the ones that Muon can take
    used: int  # in a pass
    gathered: int  # by FSDP2, which pads each first axis to a multiple of the shards; 0 if there is one shard
    split: int
    shards: int
    replicas: int


class Chunk(NamedTuple):
    """A pipeline stage. Its counts are of [tokens, hidden] tensors."""

    pieces: list[Piece]
    received: int
    sent: int
    closed: int  # the embedding and the AttnRes blocks that it adds to the stack


class Layout(NamedTuple):
    ranks: int
    parallel: ParallelConfig
    chunks: list[list[Chunk]]  # by pipeline rank
    towers: list[Piece]  # one or none, on every rank

    @classmethod
    def of(cls, recipe: Recipe, ranks: int) -> "Layout":
        spans, layers, depth = stage_spans(recipe), pieces_of(recipe.model), recipe.parallel.pp
        cuts = [cut_before(span.stop, recipe.model) for span in spans]
        pipeline = Pipeline([], cuts[:-1], Group(size=depth))
        hops = [0, *(cut.tensors - pipeline.has(after) for after, cut in enumerate(pipeline.cuts, 1)), 0]
        finals = [0, *(cut.final for cut in cuts)]
        chunks = [
            Chunk([piece for i in span for piece in layers[i]], hops[s], hops[s + 1], finals[s + 1] - finals[s])
            for s, span in enumerate(spans)
        ]
        towers = [Piece.at("tower", 0, recipe.model)] * bool(recipe.model.vision.layers)
        return cls(ranks, recipe.parallel, [chunks[rank::depth] for rank in range(depth)], towers)

    def pieces(self, rank: int) -> list[Piece]:
        return [piece for chunk in self.chunks[rank] for piece in chunk.pieces]

    def shares(self, piece: Piece) -> list[Share]:
        if piece.kind == "tower":
            return _shares(piece, 1, 1, self.ranks)
        return _shares(piece, self.parallel.ep, self.parallel.shards(self.ranks), self.ranks // self.parallel.pp)

    def copies(self, top_k: int) -> float:
        """The expert ranks that a token goes to, if its experts are drawn at random."""
        return self.parallel.ep * (1 - (1 - 1 / self.parallel.ep) ** top_k)


@cache
def _shares(piece: Piece, ep: int, shard: int, width: int) -> list[Share]:
    found = []
    for kind, split, copy in [("vectors", 1, 1), ("matrices", 1, shard), ("experts", ep, math.lcm(ep, shard))]:
        mine = [
            d
            for d in piece.declared
            if kind == ("vectors" if d.role.wide else "experts" if d.role.routed else "matrices")
        ]
        shards, used = copy // split, sum(d.shape.numel() for d in mine) // split
        sizes = [-(-d.shape[0] // copy) * d.shape[1:].numel() for d in mine]
        muon = sum(size for size, d in zip(sizes, mine, strict=True) if d.role.block)
        gathered = sum(sizes) * shards * (shards > 1)
        found += [Share(kind, sum(sizes), muon, used, gathered, split, shards, width // copy)] * bool(mine)
    return found
