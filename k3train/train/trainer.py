"""One optimiser step: accumulate gradients, reduce, clip, update, then QK-Clip and Quantile Balancing."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.config.recipe import Recipe
from k3train.model.mla import Mla
from k3train.model.moe import LatentMoe
from k3train.model.stack import K3
from k3train.ops.dispatch import path_for
from k3train.optim.balance import balanced_biases
from k3train.optim.optimizer import Optimizer
from k3train.optim.qk_clip import row_factors
from k3train.parallel.mesh import Mesh
from k3train.train.batches import MicroBatch, Work, total_work, unpack
from k3train.train.engine import Engine
from k3train.train.graphs import Graphs


class Outcome(NamedTuple):
    loss: float
    grad_norm: float  # before clipping
    expert_load: float  # of the busiest expert in any layer, over the mean
    peak_logit: float
    work: Work

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, recipe: Recipe, mesh: Mesh, dtype: torch.dtype) -> None:
        self.recipe, self.mesh = recipe, mesh
        self.model = K3(recipe.model)
        self.engine = Engine(self.model, mesh, dtype, recipe.run.seed)
        self.optimizer = Optimizer(recipe.optim, self.engine.buckets, dtype)
        self.moes = [module for module in self.model.modules() if isinstance(module, LatentMoe)]
        self.mlas = {name: module for name, module in self.model.named_modules() if isinstance(module, Mla)}
        on_kernels = mesh.device.type == "cuda" and path_for(mesh.device, dtype) == "kernel"
        self.graphs = Graphs(mesh.device, enabled=recipe.run.graphs and on_kernels)
        self.loss = torch.zeros((), dtype=torch.float64, device=mesh.device)

    def step(self, micros: Sequence[MicroBatch], lr: float) -> Outcome:
        """Every rank sees the same outcome. A non-finite one changes nothing."""
        outcome = self.gradients(micros)
        if outcome.finite:
            self.update(outcome, lr)
        return outcome

    def gradients(self, micros: Sequence[MicroBatch]) -> Outcome:
        """Leaves the gradient of the summed loss in the engine. This is the step's one wait for the device."""
        self.engine.zero_grads()
        tallies = [tally for moe in self.moes for tally in (moe.histogram, moe.load)]
        torch._foreach_zero_([self.loss, *tallies, *(mla.peak_logit for mla in self.mlas.values())])
        for micro in micros:
            key = (micro.columns.shape, micro.row, micro.whole_rows)
            self.graphs.run(key, partial(self._accumulate, micro), micro.columns)
        norm, world = self.engine.reduce_grads(), self.mesh.world
        work = Work(*map(int, world.sum_(total_work(micros)).tolist()))
        peak = world.max_(torch.stack([mla.peak_logit for mla in self.mlas.values()]).max())
        loss, norm, load, peak = torch.stack([world.sum_(self.loss), norm, self._busiest_expert(), peak]).tolist()
        return Outcome(loss / max(work.labels, 1), norm / max(work.labels, 1), load, peak, work)

    def update(self, outcome: Outcome, lr: float) -> None:
        clip = min(1, self.recipe.optim.clip_norm / (outcome.grad_norm + 1e-6))
        rates = torch.tensor([lr, clip / max(outcome.work.labels, 1)], dtype=self.engine.buckets[0].master.dtype)
        if self.mesh.world.size == 1:
            self.graphs.run("update", self._update, rates)
        else:  # collectives stay out of graphs
            self._update(rates.to(self.mesh.device))

    def _accumulate(self, micro: MicroBatch, columns: Tensor) -> None:
        loss = self.model(*unpack(columns, micro.row, micro.whole_rows))
        loss.backward()
        self.loss += loss.detach()

    def _busiest_expert(self) -> Tensor:
        if not self.moes:
            return torch.ones_like(self.loss)
        load = self.mesh.world.sum_(torch.stack([moe.load for moe in self.moes])).double()
        return (load.amax(1) / load.mean(1)).max()

    @torch.no_grad()
    def _update(self, rates: Tensor) -> None:
        self.optimizer.step(*rates)
        for name, mla in self.mlas.items():
            peak = self.mesh.world.max_(mla.peak_logit)
            for weight, factors in row_factors(peak, self.recipe.optim.clip_logit, self.recipe.model).items():
                self.engine.scale_rows(f"{name}.{weight}", factors)
        if self.moes:
            biases = [moe.bias for moe in self.moes]
            histograms = self.mesh.world.sum_(torch.stack([moe.histogram for moe in self.moes]))
            balanced = balanced_biases(histograms, torch.stack(biases), self.recipe.model.top_k)
            torch._foreach_copy_(biases, balanced.unbind())

    @torch.no_grad()
    def score(self, micros: Sequence[MicroBatch]) -> tuple[float, Work]:
        """The summed loss over all ranks, leaving the training state as it was."""
        self.graphs.clear()
        self.model.eval()
        self.loss.zero_()
        for micro in micros:
            self.loss += self.model(*unpack(micro.columns.to(self.mesh.device), micro.row, micro.whole_rows))
        self.model.train()
        world = self.mesh.world
        return world.sum_(self.loss).item(), Work(*map(int, world.sum_(total_work(micros)).tolist()))

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as views."""
        biases = {f"model.{name}": bias for name, bias in self.model.named_buffers() if name.endswith(".bias")}
        return self.engine.state() | biases | {"updates": self.optimizer.updates.view(1)}
