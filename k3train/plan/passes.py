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
    cp: int
    activations: str
    quantised: bool


def passes_of(recipe: Recipe, index: int, layout: Layout, micro_batch: int, cp: int) -> tuple[int, Pass]:
    """How many a step of this stage takes, and what each is."""
    stage, depth = recipe.curriculum.stages[index], layout.parallel.pp
    count, rows = split_rows(stage.rows, micro_batch * cp // stage.length, layout.ranks // depth // cp, depth)
    tokens = Context(Group(size=cp)).padded(rows * stage.length) // cp
    return count, Pass(tokens, stage.length, cp, recipe.activations(index), stage.quantised)
