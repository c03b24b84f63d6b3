"""Lays a sweep out as points, each an ordinary run, in ladders: lists of points that one worker trains in turn."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from k3train.config.load import load_recipe, take, unset_by
from k3train.config.recipe import CurriculumConfig, Recipe
from k3train.data import Curriculum, Loader, TokenStore
from k3train.data.config import DataConfig, Stage
from k3train.errors import require
from k3train.model.counts import count
from k3train.scaling.config import SweepConfig

TOLERANCE = 0.01  # of a budget
SAMPLE = 1 << 22  # the most positions from which padding and attention's cost are measured
MOST_POINTS = 10_000


class Line(NamedTuple):
    """All that a point is, but for its length."""

    variant: str
    width: int | None
    lr: float = 1
    batch: float = 1
    seed: int | None = None

    @property
    def name(self) -> str:
        parts = {
            f"w{self.width}": self.width,
            f"lr{self.lr:g}x": self.lr != 1,
            f"batch{self.batch:g}x": self.batch != 1,
        }
        return "-".join([self.variant, *filter(parts.get, parts), *[f"seed{self.seed}"] * bool(self.seed)])


class Point(NamedTuple):
    line: Line
    recipe: Recipe
    steps: int
    flops: float
    budget: float | None

    @property
    def folder(self) -> Path:
        return Path(self.recipe.run.dir)

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def tokens(self) -> int:
        return Curriculum(self.recipe.curriculum.stages).tokens_through(self.steps)

    @property
    def fork(self) -> int:
        """The last step before its decay, which a longer point of its ladder would have taken alike."""
        return max(math.ceil(self.steps * (1 - self.recipe.optim.cooldown) - 0.5) - 1, 0)


Ladder = list[Point]


class Grid:
    """Until it is given a store, it counts no FLOPs for attention, and so overstates the tokens of a budget."""

    def __init__(self, config: SweepConfig) -> None:
        self.config = config
        self.store: TokenStore | None = None
        self.loaded: Callable[[str, int | None], Recipe] = cache(self._load)
        axes: tuple[Any, ...]
        axes = (config.changes, config.widths or [None], config.lrs, config.batches, config.seeds or [None])
        size = math.prod(map(len, axes)) * max(len(config.budgets + config.tokens + config.ratios), 1)
        require(size <= MOST_POINTS, f"These lists make {size:,} points: keep a sweep to {MOST_POINTS:,}.")
        self.lines = [Line(*values) for values in dict.fromkeys(product(*axes))]
        scored = {_scoring(self.recipe(line)) for line in self.lines}
        require(
            len(scored) == 1,
            "The points differ in their data, last row length or eval.tokens, so their held-out losses could not be "
            "compared: set these for the whole sweep, not in a variant.",
        )
        require(self.recipe(self.lines[0]).eval.tokens, "eval.tokens=0 leaves a sweep no held-out loss: raise it.")

    @property
    def data(self) -> DataConfig:
        return self.loaded(*self.lines[0][:2]).data

    @property
    def device(self) -> str:
        return self.loaded(*self.lines[0][:2]).run.device

    def ladders(self) -> list[Ladder]:
        ladders = []
        for line in self.lines:
            lengths = dict(sorted(self._lengths(line), key=lambda length: (length[0], length[1] or 0)))
            together = [lengths] if self.config.branch else [{steps: lengths[steps]} for steps in lengths]
            ladders += [self.ladder(line, rungs) for rungs in together if rungs]
        require(ladders, "No point lies within token_range and ratio_range: widen them.")
        return ladders

    def ladder(self, line: Line, budgets: dict[int, float | None], folder: str = "points") -> Ladder:
        """A point for each of these rising numbers of steps. All read the longest one's batches, up to their end."""
        config, base, longest = self.config, self.recipe(line), max(budgets)
        stages = base.curriculum.stages
        if longest != Curriculum(stages).steps:
            stages = [replace(_only_stage(base), tokens=longest * stages[0].batch)]
        curriculum = Curriculum(stages)
        warm = curriculum.tokens_through(config.warmup_steps or min(budgets)) / curriculum.tokens
        warmup = warm if config.warmup_steps else warm * base.optim.warmup
        require(
            (config.warmup_steps or 0) < min(budgets),
            f"warmup_steps={config.warmup_steps} outlasts {line.name} at {min(budgets)} steps: lower it.",
        )
        points = []
        for steps, budget in budgets.items():
            path = Path(config.output, folder, f"{line.name}-{steps}steps")
            recipe = replace(
                base,
                curriculum=CurriculumConfig(stages),
                optim=replace(base.optim, warmup=warmup, horizon=curriculum.tokens_through(steps) / curriculum.tokens),
                run=replace(base.run, dir=str(path), stop_step=steps if steps < longest else None),
                data=DataConfig(str(self.store.folder.absolute())) if self.store else base.data,
                eval=replace(base.eval, every=steps),
                wandb=replace(base.wandb, group=base.wandb.group or Path(config.output).name),
            )
            flops = sum(self.step_flops(base, stage) * min(stage.steps, steps) for stage in stages)
            points.append(point := Point(line, recipe, steps, flops, budget))
            forks = [point.fork] if steps < longest and point.fork else []
            recipe.checkpoint = replace(base.checkpoint, milestones=[*base.checkpoint.milestones, *forks])
        return points

    def recipe(self, line: Line) -> Recipe:
        base = self.loaded(line.variant, line.width)
        stages = [replace(s, batch=max(round(s.rows * line.batch), 1) * s.length) for s in base.curriculum.stages]
        run = base.run if line.seed is None else replace(base.run, seed=line.seed)
        optim = replace(base.optim, lr=base.optim.lr * line.lr)
        return replace(base, curriculum=CurriculumConfig(stages), optim=optim, run=run)

    def step_flops(self, recipe: Recipe, stage: Stage) -> float:
        real, pairs = _density(self.store, stage.length) if self.store else (1, 0)
        return stage.batch * count(recipe.model).flops(real, pairs)

    def _load(self, variant: str, width: int | None) -> Recipe:
        config = self.config
        first = [f"width={width}"] * (width is not None) + ["optim.schedule=wsd"] * config.branch
        shared, own = [*first, *config.settings], config.changes[variant]
        recipe = load_recipe([*shared, *own])
        (file,), _ = take(own, "variant")
        if file and (rest := unset_by(file, shared)) != shared:  # a setting for all points must not undo a variant
            recipe = load_recipe([*rest, *own])
        require(
            not config.branch or recipe.optim.schedule == "wsd",
            f"A ladder cannot branch off optim.schedule={recipe.optim.schedule}: use wsd, or branch=false.",
        )
        recipe.parallel.check(config.ranks, recipe.model.layers, recipe.model.experts)
        whole = recipe.run.stop_step is None and recipe.optim.horizon == 1
        require(whole, "Every point must finish its schedule: leave run.stop_step and optim.horizon out of a sweep.")
        return recipe

    def _lengths(self, line: Line) -> Iterator[tuple[int, float | None]]:
        """Steps, with the budget that they meet."""
        config, recipe = self.config, self.recipe(line)
        if not (config.budgets or config.tokens or config.ratios):
            yield Curriculum(recipe.curriculum.stages).steps, None
            return
        stage, active = _only_stage(recipe), count(recipe.model).active
        flops = self.step_flops(recipe, stage)
        wanted: list[tuple[float, float | None]] = [(stage.batch * budget / flops, budget) for budget in config.budgets]
        wanted += [(tokens, None) for tokens in (*config.tokens, *(ratio * active for ratio in config.ratios))]
        for tokens, budget in wanted:
            if _within(tokens, config.token_range) and _within(tokens / active, config.ratio_range):
                steps = max(round(tokens / stage.batch), 1)
                require(
                    not (budget and self.store) or abs(steps * stage.batch / tokens - 1) <= TOLERANCE,
                    f"{line.name} spends {budget or 0:g} FLOPs in {tokens / stage.batch:.1f} steps, too few to meet "
                    f"that within 1%: use a smaller batch, or token_range=[{50 * stage.batch},inf] to leave it out.",
                )
                yield steps, budget


def _within(value: float, ends: list[float]) -> bool:
    return ends[0] <= value <= ends[1]


def _only_stage(recipe: Recipe) -> Stage:
    stages = recipe.curriculum.stages
    require(len(stages) == 1, f"A sweep over lengths needs a recipe of one stage, not {len(stages)}: add widths=[...].")
    return stages[0]


def _scoring(recipe: Recipe) -> str:
    return repr((recipe.data, recipe.curriculum.stages[-1].length, recipe.eval.tokens))


@cache
def _density(store: TokenStore, length: int) -> tuple[float, float]:
    """For each position of a row: the share that is no padding, and the keys that it attends to."""
    rows = min(max(SAMPLE // length, 8), 2048)
    batch = Loader(store, Curriculum([Stage(length, rows * length, rows * length)]), seed=0).batch(1, range(rows))
    return float(batch.real.mean()), float(((np.arange(1, length + 1) - batch.first) * batch.real).mean())
