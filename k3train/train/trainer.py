"""One optimiser step: accumulate gradients, reduce, clip, update, then QK-Clip and Quantile Balancing."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.config.recipe import Recipe
from k3train.model.vision import Vision
from k3train.ops.precision import wide_dtype
from k3train.optim.balance import balanced_biases, stepped_biases
from k3train.optim.optimizer import Optimizer
from k3train.optim.qk_clip import row_factors
from k3train.parallel.mesh import Mesh
from k3train.train.batches import MicroBatch, Work, total_work
from k3train.train.engine import Engine
from k3train.train.parts import build_parts
from k3train.train.passes import Passes
from k3train.train.tallies import Tallies
from k3train.train.zero import ZeroEngine


class Outcome(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    expert_load: float  # of the busiest expert in any layer, over the mean
    peak_logit: float
    work: Work
    apart: dict[str, float]  # `mtp_loss` and `vision_grad_norm`, for a model with those parts

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, recipe: Recipe, mesh: Mesh, dtype: torch.dtype) -> None:
        self.recipe, self.mesh, self.dtype = recipe, mesh, dtype
        self.parts, pipeline = build_parts(recipe, mesh)
        self.vision = Vision(recipe.model.vision, recipe.model.hidden) if recipe.model.vision.layers else None
        roots, tower = pipeline.stages if mesh.pipeline.size > 1 else self.parts, [self.vision] if self.vision else []
        kind = Engine if recipe.parallel.engine == "native" else ZeroEngine
        self.engine = kind([*self.parts, *tower], [*roots, *tower], mesh, dtype, recipe)
        self.optimizer = Optimizer(recipe.optim, self.engine.buckets, dtype, mesh.device)
        self.passes, self.tallies = Passes(self.parts, pipeline, self.vision, self.engine), Tallies(self.parts, mesh)
        self.graphs, self.moes, self.mlas = self.passes.graphs, self.tallies.moes, self.tallies.mlas

    def step(self, micros: Sequence[MicroBatch], lr: float | None) -> Outcome:
        """Every rank sees the same outcome. A non-finite one changes nothing, and nor does a step with no rate."""
        outcome = self.gradients(micros)
        if outcome.finite and lr is not None:
            self.update(outcome, lr)
        return outcome

    def gradients(self, micros: Sequence[MicroBatch]) -> Outcome:
        """Leaves the gradient of the summed loss in the engine. This is the step's one wait for the device."""
        self.engine.zero_grads()
        self.tallies.clear()
        summed = self.passes(micros)
        norm, work = self.engine.reduce_grads(), total_work(micros, self.mesh)
        apart, labels = self._apart(work), max(work.labels, 1)
        loss, norm, load, peak, *rest = torch.stack([summed, norm, *self.tallies.extremes(), *apart.values()]).tolist()
        return Outcome(loss / labels, norm / labels, load, peak, work, dict(zip(apart, rest, strict=True)))

    def update(self, outcome: Outcome, lr: float) -> None:
        clip = min(1, self.recipe.optim.clip_norm / (outcome.grad_norm + 1e-6))
        rates = torch.tensor([lr, clip / max(outcome.work.labels, 1)], dtype=wide_dtype(self.dtype))
        self.graphs.run("update" if self.passes.replaying and self.mesh.world.size == 1 else None, self._update, rates)

    @torch.no_grad()
    def _update(self, rates: Tensor) -> None:
        self.optimizer.step(*rates)
        self._clip_logits()
        self.engine.refresh_shards()
        if self.moes:
            self._balance()

    @torch.no_grad()
    def score(self, micros: Sequence[MicroBatch]) -> tuple[float, Work]:
        """The summed loss over all ranks, leaving the training state as it was."""
        return self.passes(micros).item(), total_work(micros, self.mesh)

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as views."""
        biases = {f"model.{name}.bias": moe.bias for name, moe in self.moes.items()}
        return self.engine.state() | biases | {"updates": self.optimizer.updates.view(1)}

    def _clip_logits(self) -> None:
        for name, mla in self.mlas.items():
            peak = self.mesh.stage.max_(mla.peak_logit)
            for weight, factors in row_factors(peak, self.recipe.optim.clip_logit, self.recipe.model).items():
                self.engine.scale_rows(f"{name}.{weight}", factors)

    def _balance(self) -> None:
        biases, optim = [moe.bias for moe in self.moes.values()], self.recipe.optim
        if optim.balance == "quantile":
            balanced = balanced_biases(self.tallies.histograms(), torch.stack(biases), self.recipe.model.top_k)
        else:
            balanced = stepped_biases(self.tallies.loads(), torch.stack(biases), optim.balance_step)
        torch._foreach_copy_(biases, balanced.unbind())

    def _apart(self, work: Work) -> dict[str, Tensor]:
        figures = {}
        if self.recipe.model.mtp:
            figures["mtp_loss"] = self.mesh.world.sum_(self.tallies.mtp_loss.double()) / max(work.later_labels, 1)
        if self.vision:  # every rank has the whole of its gradient by now
            norms = [self.engine.norm(bucket) for bucket in self.engine.buckets if bucket.role.everywhere]
            figures["vision_grad_norm"] = torch.stack(norms).norm() / max(work.labels, 1)
        return figures
