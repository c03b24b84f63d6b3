"""What launch/plan.py prints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.util import find_spec

from rich.console import Console
from rich.table import Table

from k3train.config.plan import PlanConfig
from k3train.config.recipe import Recipe
from k3train.data import Curriculum
from k3train.errors import UserError, require
from k3train.model.counts import count
from k3train.parallel.config import ParallelConfig
from k3train.plan.choose import ROOM, Plan, Planner
from k3train.plan.machines import GIB, Machine, gpu_named
from k3train.plan.memory import Memory
from k3train.plan.search import best_layouts, run_seconds
from k3train.plan.speed import Traffic
from k3train.units import duration

CAVEAT = (
    "Memory, traffic and times are estimates, with each row one document. They have been checked on one H100 only: "
    "nothing has run on several real GPUs. See docs/planning.md."
)


def report(recipe: Recipe, config: PlanConfig) -> None:
    machine = gpu_named(config.gpu).running(recipe)
    require(
        not machine.kernels or find_spec("triton"),
        "The kernels' memory is traced with Triton, which is not installed: run pip install triton on Linux, "
        "or add run.kernels=false for rough figures of the reference ops.",
    )
    memory = config.gpu_gib * GIB if config.gpu_gib else machine.memory
    machine = replace(machine, memory=memory, host_memory=config.host_gib * GIB)
    console = Console(markup=False, highlight=False, soft_wrap=True)
    console.width = max(console.width, 40 + 24 * len(recipe.curriculum.stages))
    console.print(*_totals(recipe), f"On {config.gpus:,} x {machine.name}, each of {memory / GIB:.1f} GiB.", sep="\n")
    try:
        recipe.parallel.check(config.gpus, recipe.model.layers, recipe.model.experts, suggest=False)
    except UserError as error:
        console.print(f"\nThe recipe's layout does not work here: {error}")
    else:
        plans = Planner.of(recipe, config.gpus, machine).plans()
        seconds = run_seconds(recipe, [plan.option for plan in plans])
        console.print(f"\nThe recipe's layout: {settings(recipe.parallel)}")
        console.print(_table(recipe, plans, config.gpus, machine))
        short = [f"stage {number}" for number, plan in enumerate(plans, 1) if not plan.fits]
        verdict = f"Not within {ROOM:.0%} of the memory: {', '.join(short)}."
        console.print(verdict if short else f"Every stage fits. The run takes an estimated {duration(seconds)}.")
    if config.layouts:
        best = best_layouts(recipe, config.gpus, machine, config.layouts)
        none = "No layout fits: use more GPUs, shorter rows or a smaller model."
        console.print(
            "\n" + ("The best layouts that fit, with run.micro_batch and run.activations auto:" if best else none)
        )
        for found in best:
            most = max(plan.memory.total for plan in found.plans) / GIB
            console.print(f"  {settings(found.parallel)}  # {duration(found.seconds)}, {most:.1f} GiB")
    console.print(f"\n{CAVEAT}")


def settings(parallel: ParallelConfig) -> str:
    """As they are typed."""
    cp = parallel.cp[0] if len(set(parallel.cp)) == 1 else str(parallel.cp).replace(" ", "")
    sizes = {name: getattr(parallel, name) for name in ("pp", "interleave", "ep", "shard")} | {"cp": cp}
    return " ".join(f"parallel.{name}={size}" for name, size in sizes.items())


def _totals(recipe: Recipe) -> list[str]:
    released, trained = count(recipe.model.released), count(recipe.model)
    extra = f", and {trained.parameters - released.parameters:,} more in the prediction layer" * recipe.model.mtp
    flops = sum(stage.steps * _step_flops(recipe, index) for index, stage in enumerate(recipe.curriculum.stages))
    return [
        f"{released.parameters:,} parameters, of which a token uses {released.active:,}{extra}.",
        f"{Curriculum(recipe.curriculum.stages).tokens:,} tokens and {flops:.3g} FLOPs in all.",
    ]


def _step_flops(recipe: Recipe, index: int) -> float:
    stage = recipe.curriculum.stages[index]
    return count(recipe.model).flops(stage.batch, stage.batch * (stage.length + 1) / 2)


def _table(recipe: Recipe, plans: Sequence[Plan], ranks: int, machine: Machine) -> Table:
    table = Table("", box=None, pad_edge=False)
    for number in range(1, len(plans) + 1):
        table.add_column(f"stage {number}", justify="right")

    def row(label: str, cell: Callable[[Plan], str]) -> None:
        table.add_row(label, *map(cell, plans))

    def sizes(names: Sequence[str], values: Callable[[Plan], Sequence[float]]) -> None:
        for name, *found in zip(names, *map(values, plans), strict=True):
            table.add_row(f"  {name}", *(f"{size / GIB:,.1f}" for size in found))

    row("row length", lambda plan: f"{plan.option.work.row:,}")
    row("data x context ranks", lambda p: f"{ranks // recipe.parallel.pp // p.option.work.cp} x {p.option.work.cp}")
    row("micro-batches x a rank's tokens", lambda plan: f"{plan.option.passes:,} x {plan.option.work.tokens:,}")
    row("activations", lambda plan: plan.option.work.activations)
    table.add_row("estimated GiB on the fullest rank")
    sizes([*Memory._fields, "peak"], lambda plan: [*plan.memory, plan.memory.total])
    sizes(["held beside CUDA graphs", "offloaded to the host"], lambda p: [p.needed - p.memory.total, p.host])
    row("  fits", lambda plan: "yes" if plan.fits else "barely" if plan.load <= 1 else "NO")
    table.add_row("estimated GiB a rank sends in a step")
    sizes(Traffic._fields, lambda plan: plan.option.speed.traffic)
    row("pipeline bubble", lambda plan: f"{plan.option.speed.bubble:.0%}")
    row("estimated step time", lambda plan: duration(plan.option.speed.seconds))
    rates = (_step_flops(recipe, index) / plan.option.speed.seconds for index, plan in enumerate(plans))
    table.add_row("estimated MFU", *(f"{rate / ranks / machine.flops:.0%}" for rate in rates))
    return table
