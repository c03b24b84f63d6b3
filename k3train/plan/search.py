"""Finds the layouts in which a whole curriculum fits and takes the least time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from k3train.config.recipe import AUTO, Recipe
from k3train.parallel.config import ParallelConfig
from k3train.plan.choose import MOST_TOKENS, ROOM, Option, Plan, Planner
from k3train.plan.layout import Layout
from k3train.plan.machines import NODE, Machine
from k3train.plan.memory import resident

MOST_INTERLEAVED = 3  # past this, torch's schedule gathers a stage's weights again and again
FEWEST_TOKENS = 4096  # of a row, on one context rank
LEAST_SEGMENT = 8192  # smaller ones save little, and take long to trace


class Found(NamedTuple):
    seconds: float  # of the whole curriculum
    parallel: ParallelConfig
    plans: list[Plan]


def run_seconds(recipe: Recipe, options: list[Option]) -> float:
    return sum(stage.steps * o.speed.seconds for stage, o in zip(recipe.curriculum.stages, options, strict=True))


def best_layouts(recipe: Recipe, ranks: int, machine: Machine, count: int) -> list[Found]:
    """Layouts are tried in the order of their time with ample memory, until none that is left can be faster."""
    recipe = replace(recipe, run=replace(recipe.run, micro_batch=AUTO, activations=AUTO))
    stages, best = range(len(recipe.curriculum.stages)), list[Found]()

    def bound(planner: Planner) -> float:
        fastest = [min(_options(planner, index, "keep"), key=lambda option: option.speed.seconds) for index in stages]
        return run_seconds(recipe, fastest)

    planners = [Planner(recipe, layout, machine) for layout in _layouts(recipe, ranks, machine)]
    for seconds, planner in sorted(((bound(planner), planner) for planner in planners), key=lambda pair: pair[0]):
        if len(best) == count and seconds >= best[-1].seconds:
            break
        plans: list[Plan] = []
        for index in stages:
            if not (plan := planner.fastest(_options(planner, index))):
                break
            plans.append(plan)
        else:
            parallel = replace(planner.layout.parallel, cp=[plan.option.work.cp for plan in plans])
            found = Found(run_seconds(recipe, [plan.option for plan in plans]), parallel, plans)
            best = sorted([*best, found], key=lambda found: found.seconds)[:count]
    return best


def _layouts(recipe: Recipe, ranks: int, machine: Machine) -> Iterator[Layout]:
    """Those that have room for the parameters. DeepSpeed has only the one."""
    native, model = recipe.parallel.engine == "native", recipe.model
    for pp in _divisors(ranks if native else 1):
        width = ranks // pp
        for interleave in range(1, 1 + min(MOST_INTERLEAVED if pp > 1 else 1, model.layers // pp)):
            staged = Layout.of(replace(recipe, parallel=replace(recipe.parallel, pp=pp, interleave=interleave)), ranks)
            shards = [1, *[NODE] * (width > NODE and width % NODE == 0), *[0] * (width > 1)] if native else [1]
            for ep in _divisors(math.gcd(width, model.experts) if native else 1):
                for shard in shards * (ep <= NODE or recipe.parallel.transport == "collective"):
                    layout = staged._replace(parallel=replace(staged.parallel, ep=ep, shard=shard))
                    loads = (resident(recipe, layout, machine, rank).total / machine.memory for rank in range(pp))
                    if all(load <= ROOM for load in loads):
                        yield layout


def _options(planner: Planner, index: int, *policies: str) -> list[Option]:
    """With each cp that gives a rank a sensible part of a row; failing those, with the most."""
    length = planner.recipe.curriculum.stages[index].length
    rows, width = planner.recipe.curriculum.stages[index].rows, planner.layout.ranks // planner.layout.parallel.pp
    sizes = [cp for cp in _divisors(width) if cp == 1 or length // cp >= FEWEST_TOKENS or rows * cp <= width]
    sizes = [cp for cp in sizes if length // cp <= MOST_TOKENS] or sizes[-1:]
    return [option for cp in sizes for option in planner.options(index, cp, policies, LEAST_SEGMENT)]


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})
