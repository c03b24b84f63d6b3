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
from k3train.ops.dispatch import path_for
from k3train.ops.experts import Rounding
from k3train.ops.precision import wide_dtype
from k3train.optim.balance import balanced_biases, stepped_biases
from k3train.optim.optimizer import Optimizer
from k3train.optim.qk_clip import row_factors
from k3train.parallel.mesh import Mesh
from k3train.train.activations import activation_policy
from k3train.train.batches import MicroBatch, Work, total_work
from k3train.train.engine import Engine
from k3train.train.graphs import Graphs
from k3train.train.parts import build_parts
from k3train.train.warm_up import compile_ahead
from k3train.train.zero import ZeroEngine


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
        self.recipe, self.mesh, self.dtype = recipe, mesh, dtype
        self.parts, self.pipeline = build_parts(recipe, mesh)
        roots = self.pipeline.stages if mesh.pipeline.size > 1 else self.parts
        native = recipe.parallel.engine == "native"
        self.engine = (Engine if native else ZeroEngine)(self.parts, roots, mesh, dtype, recipe)
        self.optimizer = Optimizer(recipe.optim, self.engine.buckets, dtype, mesh.device)
        modules = [named for part in self.parts for named in part.named_modules()]
        self.moes = {name: module for name, module in modules if isinstance(module, LatentMoe)}
        self.mlas = {name: module for name, module in modules if isinstance(module, Mla)}
        on_kernels = mesh.device.type == "cuda" and path_for(mesh.device, dtype) != "reference"
        silent = mesh.experts.replicas.size == mesh.world.size  # a micro-batch then needs no other rank, unless by cp
        self.graphs = Graphs(mesh.device, enabled=recipe.run.graphs and on_kernels and silent and native)
        self.loss = torch.zeros((), dtype=torch.float64, device=mesh.device)
        self.uncompiled = on_kernels

    def step(self, micros: Sequence[MicroBatch], lr: float | None) -> Outcome:
        """Every rank sees the same outcome. A non-finite one changes nothing, and nor does a step with no rate."""
        outcome = self.gradients(micros)
        if outcome.finite and lr is not None:
            self.update(outcome, lr)
        return outcome

    def gradients(self, micros: Sequence[MicroBatch]) -> Outcome:
        """Leaves the gradient of the summed loss in the engine. This is the step's one wait for the device."""
        if self.uncompiled:
            compile_ahead(self.recipe.model, micros[0], self.mesh.device)
            self.uncompiled = False
        self.engine.zero_grads()
        tallies = [tally for moe in self.moes.values() for tally in (moe.histogram, moe.load)]
        torch._foreach_zero_([self.loss, *tallies, *(mla.peak_logit for mla in self.mlas.values())])
        with activation_policy(self.parts, micros[0].activations):
            self._pass(micros)
        norm, work, world = self.engine.reduce_grads(), total_work(micros, self.mesh), self.mesh.world
        figures = torch.cat([world.sum_(self.loss)[None], norm[None], world.max_(self._extremes())])
        loss, norm, load, peak = figures.tolist()
        return Outcome(loss / max(work.labels, 1), norm / max(work.labels, 1), load, peak, work)

    def update(self, outcome: Outcome, lr: float) -> None:
        clip = min(1, self.recipe.optim.clip_norm / (outcome.grad_norm + 1e-6))
        rates = torch.tensor([lr, clip / max(outcome.work.labels, 1)], dtype=wide_dtype(self.dtype))
        self.graphs.run("update" if self.mesh.world.size == 1 else None, self._update, rates)

    @torch.no_grad()
    def score(self, micros: Sequence[MicroBatch]) -> tuple[float, Work]:
        """The summed loss over all ranks, leaving the training state as it was."""
        self.loss.zero_()
        self._pass(micros)
        return self.mesh.world.sum_(self.loss).item(), total_work(micros, self.mesh)

    def state(self) -> dict[str, Tensor]:
        """All that a checkpoint holds, as views."""
        biases = {f"model.{name}.bias": moe.bias for name, moe in self.moes.items()}
        return self.engine.state() | biases | {"updates": self.optimizer.updates.view(1)}

    def _pass(self, micros: Sequence[MicroBatch]) -> None:
        """Adds up the loss, and its gradient and the layers' statistics unless gradients are off."""
        training, device = torch.is_grad_enabled(), self.mesh.device
        for part in self.parts:
            part.train(training)
        for moe in self.moes.values():  # held-out text is scored as an MXFP4 export would score it
            moe.routed.rounding = Rounding(weights=micros[0].quantised, inputs=micros[0].quantised and training)
        if self.mesh.pipeline.size > 1:
            arguments = [micro.arguments(micro.columns.to(device, non_blocking=True)) for micro in micros]
            shape = len(arguments[0][0]), self.recipe.model.hidden
            self.loss += sum(loss.double() for loss in self.pipeline.run(arguments, shape, self.dtype, device))
            return
        if not (replayable := training and micros[0].context.group.size == 1):
            self.graphs.free()
        for count, micro in enumerate(micros, 1):
            key = (micro.columns.shape, micro.row, micro.whole_rows, micro.activations, micro.quantised)
            self.graphs.run(
                key if replayable else None, partial(self._micro_batch, micro, count == len(micros)), micro.columns
            )

    def _micro_batch(self, micro: MicroBatch, last: bool, columns: Tensor) -> None:
        loss = self.parts[0](*micro.arguments(columns))
        if loss.requires_grad:
            self.engine.backward(loss, last)
        self.loss += loss.detach()

    def _extremes(self) -> Tensor:
        """Over this rank's layers: the busiest expert's load over the mean, and the largest logit."""
        extremes = self.loss.new_zeros(2)
        if self.moes:
            load = self._tallied("load").double()
            extremes[0] = (load.amax(1) / load.mean(1)).max()
        if self.mlas:
            extremes[1] = torch.stack([mla.peak_logit for mla in self.mlas.values()]).max()
        return extremes

    @torch.no_grad()
    def _update(self, rates: Tensor) -> None:
        self.optimizer.step(*rates)
        for name, mla in self.mlas.items():
            peak = self.mesh.stage.max_(mla.peak_logit)
            for weight, factors in row_factors(peak, self.recipe.optim.clip_logit, self.recipe.model).items():
                self.engine.scale_rows(f"{name}.{weight}", factors)
        self.engine.refresh_shards()
        if self.moes:
            biases, optim = [moe.bias for moe in self.moes.values()], self.recipe.optim
            if optim.balance == "quantile":
                balanced = balanced_biases(self._tallied("histogram"), torch.stack(biases), self.recipe.model.top_k)
            else:
                balanced = stepped_biases(self._tallied("load"), torch.stack(biases), optim.balance_step)
            torch._foreach_copy_(biases, balanced.unbind())

    def _tallied(self, name: str) -> Tensor:
        """One of the routers' counts over the whole batch, for each of this rank's layers."""
        return self.mesh.stage.sum_(torch.stack([getattr(moe, name) for moe in self.moes.values()]))
