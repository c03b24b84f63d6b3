"""Puts the plans to work at start-up: refuses a stage that cannot fit, and fills in the settings that are `auto`."""

from dataclasses import replace
from typing import Any

from k3train.config.recipe import AUTO, Recipe, RunConfig, of_stage
from k3train.data import Curriculum
from k3train.errors import UserError
from k3train.plan.choose import Plan, Planner
from k3train.plan.machines import GIB, Machine
from k3train.plan.memory import resident

ADVICE = "launch/plan.py lists the layouts that fit."


def settled(recipe: Recipe, ranks: int, machine: Machine) -> RunConfig:
    """The run's settings, with nothing left to choose. Stages after `run.stop_step` need not fit."""
    planner, curriculum = Planner.of(recipe, ranks, machine), Curriculum(recipe.curriculum.stages)
    _require_room_for_parameters(planner)
    plans = planner.plans()
    for index, plan in enumerate(plans):
        if plan.load > 1 and curriculum.steps_before[index] < (recipe.run.stop_step or curriculum.steps):
            stop = f", or end before it with run.stop_step={curriculum.steps_before[index]}" * (index > 0)
            raise UserError(
                f"Stage {index + 1}, with rows of {plan.option.work.row:,} tokens, would run out of memory. "
                f"{shortage(plan, machine)}: {_remedy(recipe, index, plan)}{stop}. {ADVICE}"
            )
    sizes = _one_if_alike([plan.option.micro_batch for plan in plans])
    return replace(recipe.run, micro_batch=sizes, activations=_one_if_alike([p.option.work.activations for p in plans]))


def shortage(plan: Plan, machine: Machine) -> str:
    if plan.load > plan.needed / machine.memory:
        return (
            f"Each rank offloads an estimated {plan.host / GIB:,.1f} GiB beside its checkpoints, "
            f"and its share of the host's memory is {machine.host_memory / GIB:,.1f}"
        )
    return (
        f"It needs an estimated {plan.needed / GIB:,.1f} GiB, and each {machine.name} has {machine.memory / GIB:,.1f}"
    )


def _require_room_for_parameters(planner: Planner) -> None:
    parallel, machine = planner.recipe.parallel, planner.machine
    if (needed := max(resident(*planner, rank).total for rank in range(parallel.pp))) > machine.memory:
        fix = "use more ranks with parallel.shard=0"
        if parallel.engine == "deepspeed":
            fix = f"{fix} on the native engine" if parallel.offload else "use more ranks, parallel.offload=true"
        raise UserError(
            f"This model's weights, gradients and optimiser state alone need {needed / GIB:,.0f} GiB, and each "
            f"{machine.name} has {machine.memory / GIB:,.0f}: {fix}, or a smaller model. {ADVICE}"
        )


def _remedy(recipe: Recipe, index: int, plan: Plan) -> str:
    given = [name for name in ("micro_batch", "activations") if of_stage(getattr(recipe.run, name), index) != AUTO]
    freed = f"set {' '.join(f'run.{name}=auto' for name in given)}, " * bool(given)
    freed += "lower run.patches, " * bool(recipe.model.vision.layers)
    return f"{freed}raise parallel.cp above {plan.option.work.cp} on more ranks, or shorten the rows"


def _one_if_alike(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values
