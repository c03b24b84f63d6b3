"""Puts the plans to work at start-up: refuses a stage that cannot fit, and fills in the settings that are `auto`."""

from dataclasses import replace
from typing import Any

from k3train.config.recipe import AUTO, Recipe, RunConfig, of_stage
from k3train.data import Curriculum
from k3train.errors import UserError
from k3train.plan.choose import ROOM, Plan, Planner
from k3train.plan.machines import GIB, Machine
from k3train.plan.memory import resident

ADVICE = "`k3train plan` lists the layouts that fit, and run.check_memory=false tries this one anyway."


def settled(recipe: Recipe, ranks: int, machine: Machine, done: int = 0) -> RunConfig:
    """The run's settings, with nothing left to choose. Only the steps from `done` to `run.stop_step` must fit."""
    planner = Planner.of(recipe, ranks, machine)
    if recipe.run.check_memory:
        _require_room_for_parameters(planner)
    plans = planner.plans()
    if recipe.run.check_memory:
        _require_room_for_stages(recipe, plans, machine, done)
    sizes = [
        _micro_batch(plan, machine) if of_stage(recipe.run.micro_batch, index) == AUTO else plan.option.micro_batch
        for index, plan in enumerate(plans)
    ]
    policies = [plan.option.work.activations for plan in plans]
    return replace(recipe.run, micro_batch=_one_if_alike(sizes), activations=_one_if_alike(policies))


def shortage(plan: Plan, machine: Machine) -> str:
    if plan.host_load > plan.device_load:
        return (
            f"Each rank offloads an estimated {plan.host / GIB:,.1f} GiB beside its checkpoints, "
            f"and its share of the host's memory is {machine.host_memory / GIB:,.1f}"
        )
    return (
        f"It needs an estimated {plan.needed / GIB:,.1f} GiB, and each {machine.name} has {machine.memory / GIB:,.1f}"
    )


def _micro_batch(plan: Plan, machine: Machine) -> int:
    """Held-out text fills a micro-batch even where a step's rows are too few to, so that must fit as well."""
    size, tokens, memory = plan.option.micro_batch, plan.option.work.tokens, plan.memory
    spare = max(ROOM * machine.memory - plan.needed, 0)
    while size > tokens * (1 + spare / (memory.activations + memory.working)):
        size = max(size // 2, tokens)
    return size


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


def _require_room_for_stages(recipe: Recipe, plans: list[Plan], machine: Machine, done: int) -> None:
    """On the reference ops a pass's memory is only roughly known, so half of it is left out."""
    edges = Curriculum(recipe.curriculum.stages).steps_before
    for index, plan in enumerate(plans):
        doubt = 0 if machine.kernels else (plan.memory.activations + plan.memory.working) / 2
        to_come = max(edges[index], done) < min(edges[index + 1], recipe.last_step)
        if to_come and (plan.memory.total - doubt > machine.memory or plan.host_load > 1):
            stop = f", or end before it with run.stop_step={edges[index]}" * (edges[index] > done)
            raise UserError(
                f"Stage {index + 1}, with rows of {plan.option.work.row:,} tokens, would run out of memory. "
                f"{shortage(plan, machine)}: {_remedy(recipe, index, plan)}{stop}. {ADVICE}"
            )


def _remedy(recipe: Recipe, index: int, plan: Plan) -> str:
    given = [name for name in ("micro_batch", "activations") if of_stage(getattr(recipe.run, name), index) != AUTO]
    freed = f"set {' '.join(f'run.{name}=auto' for name in given)}, " * bool(given)
    freed += "use a host with more memory, " * (plan.host_load > plan.device_load)
    freed += "lower run.patches, " * bool(recipe.model.vision.layers)
    return f"{freed}raise parallel.cp above {plan.option.work.cp} on more ranks, or shorten the rows"


def _one_if_alike(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values
