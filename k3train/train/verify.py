"""Compares a layout with one process, tensor by tensor. Each rank runs the one process too, and checks its own part.

In fp64 both sides simply train. In lower precision, rounding flips near-ties between experts and Muon magnifies it, so
the layout replays the one process's routes, and its update is checked from the one process's gradient.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config.recipe import Recipe
from k3train.data import Curriculum
from k3train.parallel.config import ParallelConfig
from k3train.parallel.mesh import Mesh
from k3train.train.batches import Reader, stage_batches
from k3train.train.replay import share_routes
from k3train.train.setup import prepared
from k3train.train.trainer import Trainer

# The largest error over the largest value; for bf16, relative RMS.
LIMITS = {torch.float64: 1e-9, torch.float32: 1e-5, torch.bfloat16: 0.02}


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
    curriculum = Curriculum(recipe.curriculum.stages)
    steps = [before + 1 for before in curriculum.steps_before[:-1]]
    steps += [min(steps[-1] + later, curriculum.steps) for later in range(1, 4 - len(steps))]
    recipe = replace(recipe, run=replace(recipe.run, graphs=False))
    with prepared(recipe) as (_, loader, mesh, dtype):
        alone = Trainer(replace(recipe, parallel=ParallelConfig()), Mesh.alone(mesh.device), dtype)
        pair = Pair(alone, Trainer(recipe, mesh, dtype))
        return [d for step in steps for d in pair.step(step, curriculum.stage_index(step), partial(loader.batch, step))]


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
    def __init__(self, alone: Trainer, layout: Trainer) -> None:
        self.alone, self.layout, self.exact = alone, layout, alone.dtype == torch.float64

    def step(self, step: int, stage: int, read: Reader) -> list[Difference]:
        alone, layout = self.alone, self.layout
        if not self.exact:
            share_routes(alone, layout, stage)
        expected, found = (t.gradients(stage_batches(t.recipe, stage, t.mesh, read)) for t in (alone, layout))
        figures = {
            name: torch.tensor([getattr(o, name) for o in (found, expected)], dtype=torch.float64)
            for name in ("loss", "grad_norm")
        }
        pairs = {("figure", name): (both[0], both[1]) for name, both in figures.items()}
        pairs |= {("gradient", n): (x, self._part(alone.engine.grads, n)) for n, x in layout.engine.grads.items()}
        differences = self._compare(step, pairs)

        before = {name: 0 if self.exact else master.clone() for name, master in layout.engine.masters.items()}
        if not self.exact:
            # Some GPU sums have no fixed order, so the ranks' single processes would drift apart unless they agree.
            expected = layout.mesh.world.collect(expected)[0]
            for bucket in alone.engine.buckets:
                layout.mesh.world.max_(bucket.grad)
            self._adopt(layout.engine.grads, alone.engine.grads)
        alone.update(expected, alone.recipe.optim.lr)
        layout.update(found if self.exact else expected, alone.recipe.optim.lr)
        pairs = {
            ("weight" if self.exact else "update", name): (
                master - before[name],
                self._part(alone.engine.masters, name) - before[name],
            )
            for name, master in layout.engine.masters.items()
        }
        if self.exact:
            pairs |= {("router bias", name): (moe.bias, alone.moes[name].bias) for name, moe in layout.moes.items()}
        differences += self._compare(step, pairs)
        if not self.exact:
            self._adopt(layout.engine.masters, alone.engine.masters)
            layout.engine.refresh_weights()
        return differences

    def _part(self, whole: dict[str, Tensor], name: str) -> Tensor:
        return self.layout.engine.stored(name, whole[name])

    def _adopt(self, parts: dict[str, Tensor], whole: dict[str, Tensor]) -> None:
        for name, part in parts.items():
            part.copy_(self._part(whole, name))

    def _compare(self, step: int, pairs: dict[tuple[str, str], tuple[Tensor, Tensor]]) -> list[Difference]:
        limit, order = LIMITS[self.alone.dtype], 2 if self.alone.dtype == torch.bfloat16 else torch.inf
        mine = [
            (key, [torch.linalg.vector_norm(x.double(), order).item() for x in (found - expected, expected)])
            for key, (found, expected) in pairs.items()
            if found.numel()
        ]
        norms: dict[tuple[str, str], list[list[float]]] = {}
        for key, both in chain(*self.layout.mesh.world.collect(mine)):
            norms.setdefault(key, []).append(both)
        with np.errstate(divide="ignore"):
            totals = {key: np.linalg.norm(parts, order, axis=0) for key, parts in norms.items()}
            return [
                Difference(step, *key, float(error and error / size), limit) for key, (error, size) in totals.items()
            ]
