"""A curriculum stage as one rank meets it."""

from typing import NamedTuple

from k3train.config.recipe import Recipe
from k3train.parallel.context import Context
from k3train.parallel.group import Group
from k3train.plan.layout import Layout
from k3train.plan.stages import split_rows


class Pass(NamedTuple):
    """One micro-batch, forward and backward."""

    tokens: int  # of this rank
    row: int
    cp: int = 1
    activations: str = "keep"
    quantised: bool = False
    split: bool = False  # the routed experts are divided between ranks
    sharded: bool = False  # FSDP2 or DeepSpeed takes the matrices' gradients, so kernels cannot add them in place
    alone: bool = False  # it needs no other rank and run.graphs is on, so most policies make it a CUDA graph


def passes_of(recipe: Recipe, index: int, layout: Layout, micro_batch: int, cp: int) -> tuple[int, Pass]:
    """How many a step of this stage takes, and what each is."""
    stage, parallel, depth = recipe.curriculum.stages[index], layout.parallel, layout.parallel.pp
    count, rows = split_rows(stage.rows, micro_batch * cp // stage.length, layout.ranks // depth // cp, depth)
    tokens = Context(Group(size=cp)).padded(rows * stage.length) // cp
    sharded = parallel.shards(layout.ranks) > 1 or parallel.engine == "deepspeed"
    alone = depth == cp == parallel.ep == 1 and not sharded and recipe.run.graphs
    return count, Pass(
        tokens, stage.length, cp, recipe.activations(index), stage.quantised, parallel.ep > 1, sharded, alone
    )
