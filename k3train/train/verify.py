"""Compares a layout with one process, tensor by tensor. Each rank runs the one process too, and checks its own part.

In fp64 both sides simply train. In lower precision, rounding flips near-ties between experts and Muon magnifies it, so
the layout replays the one process's routes, and its update is checked from the one process's gradient.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config.activations import Policy
from k3train.config.recipe import Recipe
from k3train.data import Curriculum
from k3train.errors import require
from k3train.parallel.config import ParallelConfig
from k3train.parallel.mesh import Mesh
from k3train.train.batches import Reader, stage_batches
from k3train.train.replay import share_routes
from k3train.train.setup import prepared
from k3train.train.trainer import Outcome, Trainer

# The largest error over the largest value; for bf16, relative RMS.
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-5, torch.bfloat16: 0.02}

Pairs = dict[str, tuple[Tensor, ...]]  # by name: what was found, and what was expected


class Difference(NamedTuple):
    step: int
    kind: str
    name: str
    error: float
    limit: float

    @property
    def within_limit(self) -> bool:
        return self.error <= self.limit


def verify(recipe: Recipe) -> list[Difference]:
    """Takes the first step of each curriculum stage, and at least three steps. All ranks return the same."""
    _require_comparable(recipe)
    curriculum = Curriculum(recipe.curriculum.stages)
    steps = [before + 1 for before in curriculum.steps_before[:-1]]
    steps += [min(steps[-1] + later, curriculum.steps) for later in range(1, 4 - len(steps))]
    recipe = replace(recipe, run=replace(recipe.run, graphs=False))
    with prepared(recipe) as (_, loader, mesh, dtype):
        alone = Trainer(replace(recipe, parallel=ParallelConfig()), Mesh.alone(mesh.device), dtype)
        pair = Pair(alone, Trainer(recipe, mesh, dtype))
        return [d for step in steps for d in pair.step(step, curriculum.stage_index(step), partial(loader.batch, step))]


def _require_comparable(recipe: Recipe) -> None:
    """Rounding to 8 bits turns a difference in the last bit into several percent, so right layouts would fail."""
    stages, fixes = recipe.curriculum.stages, []
    if any(Policy.parse(recipe.activations(index)).fp8 for index in range(len(stages))):
        fixes.append("run.activations=keep")
    if recipe.precision == "fp8":
        fixes.append("precision=bf16")
    if recipe.precision != "fp64":
        fixes += [f"curriculum.stages.{index}.quantised=false" for index, stage in enumerate(stages) if stage.quantised]
    require(
        not fixes,
        f"Values that are rounded to 8 bits differ between layouts, and would hide a fault: add {' '.join(fixes)}. "
        "A quantised stage can be compared with precision=fp64.",
    )


def report(differences: Sequence[Difference]) -> str:
    """The worst tensor of each kind in each step, and every tensor past its limit."""
    worst = {(d.step, d.kind): d for d in sorted(differences, key=lambda d: d.error)}
    shown = [d for d in differences if not d.within_limit or d is worst[d.step, d.kind]]
    lines = [
        f"step {d.step:<7} {d.kind:<12} {d.error:8.1e} {'<=' if d.within_limit else '> '} {d.limit:g}  {d.name}"
        for d in shown
    ]
    failed = sum(not d.within_limit for d in differences)
    verdict = f"DIFFERENT: {failed} of" if failed else "Equal to one process: none of"
    return "\n".join([*lines, f"{verdict} {len(differences)} comparisons are past their limit."])


class Pair:
    """The two trainers. Each comparison is of what the layout found with what the one process did."""

    def __init__(self, alone: Trainer, layout: Trainer) -> None:
        self.alone, self.layout = alone, layout

    def step(self, step: int, stage: int, read: Reader) -> list[Difference]:
        alone, layout, exact = self.alone, self.layout, self.alone.dtype == torch.float64
        if not exact:
            share_routes(alone, layout, stage)
        expected, found = (t.gradients(stage_batches(t.recipe, stage, t.mesh, read)) for t in (alone, layout))
        both = [{"loss": o.loss, "grad_norm": o.grad_norm} | o.apart for o in (found, expected)]
        figures = {name: torch.tensor([one[name] for one in both], dtype=torch.float64).unbind() for name in both[0]}
        differences = self._compare(step, "figure", figures)
        differences += self._compare(step, "gradient", self._beside(layout.engine.grads, alone.engine.grads))
        differences += self._update_apart(step, found, expected) if exact else self._update_alike(step, expected)
        return differences

    def _update_apart(self, step: int, found: Outcome, expected: Outcome) -> list[Difference]:
        alone, layout = self.alone, self.layout
        alone.update(expected, alone.recipe.optim.lr)
        layout.update(found, alone.recipe.optim.lr)
        weights = self._beside(layout.engine.masters, alone.engine.masters)
        biases: Pairs = {name: (moe.bias, alone.moes[name].bias) for name, moe in layout.moes.items()}
        return self._compare(step, "weight", weights) + self._compare(step, "router bias", biases)

    def _update_alike(self, step: int, outcome: Outcome) -> list[Difference]:
        """Both update from the one process's gradient, and go on from its weights."""
        alone, layout, world = self.alone, self.layout, self.layout.mesh.world
        # Some GPU sums have no fixed order, so the ranks' single processes would drift apart unless they agree.
        outcome = world.collect(outcome)[0]
        for bucket in alone.engine.buckets:
            world.max_(bucket.grad)
        for grad, expected in self._beside(layout.engine.grads, alone.engine.grads).values():
            grad.copy_(expected)
        before = {name: master.clone() for name, master in layout.engine.masters.items()}
        for trainer in (alone, layout):
            trainer.update(outcome, alone.recipe.optim.lr)
        masters = self._beside(layout.engine.masters, alone.engine.masters)
        updates = {name: tuple(master - before[name] for master in both) for name, both in masters.items()}
        for master, expected in masters.values():
            master.copy_(expected)
        layout.engine.refresh_weights()
        return self._compare(step, "update", updates)

    def _beside(self, parts: dict[str, Tensor], wholes: dict[str, Tensor]) -> Pairs:
        return {name: (part, self.layout.engine.stored(name, wholes[name])) for name, part in parts.items()}

    def _compare(self, step: int, kind: str, pairs: Pairs) -> list[Difference]:
        """Each rank measures its parts, and all combine the measures."""
        limit, order = LIMITS[self.alone.dtype], 2 if self.alone.dtype == torch.bfloat16 else torch.inf
        mine = [
            (name, [torch.linalg.vector_norm(x.double(), order).item() for x in (found - expected, expected)])
            for name, (found, expected) in pairs.items()
            if found.numel()
        ]
        norms = defaultdict(list)
        for name, both in chain(*self.layout.mesh.world.collect(mine)):
            norms[name].append(both)
        totals = {name: np.linalg.norm(parts, order, axis=0) for name, parts in norms.items()}
        with np.errstate(divide="ignore"):
            return [Difference(step, kind, name, float(e and e / size), limit) for name, (e, size) in totals.items()]
