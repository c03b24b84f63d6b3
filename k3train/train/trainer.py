"""One optimiser step: accumulate gradients, reduce, clip, update, then QK-Clip and Quantile Balancing."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.activations import activation_policy
from k3train.config.activations import Policy
from k3train.config.recipe import Recipe
from k3train.model.mla import Mla
from k3train.model.moe import LatentMoe
from k3train.model.vision import Vision
from k3train.ops.dispatch import path_for
from k3train.ops.experts import Rounding
from k3train.ops.precision import wide_dtype
from k3train.optim.balance import balanced_biases, stepped_biases
from k3train.optim.optimizer import Optimizer
from k3train.optim.qk_clip import row_factors
from k3train.parallel.mesh import Mesh
from k3train.train.batches import MicroBatch, Work, total_work
from k3train.train.encoder import Slot, encoded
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
    apart: dict[str, float]  # `mtp_loss` and `vision_grad_norm`, for a model with those parts

    @property
    def finite(self) -> bool:
        return math.isfinite(self.grad_norm)


class Trainer:
    def __init__(self, recipe: Recipe, mesh: Mesh, dtype: torch.dtype) -> None:
        self.recipe, self.mesh, self.dtype = recipe, mesh, dtype
        self.parts, self.pipeline = build_parts(recipe, mesh)
        roots = self.pipeline.stages if mesh.pipeline.size > 1 else self.parts
        native = recipe.parallel.engine == "native"
        self.vision = Vision(recipe.model.vision, recipe.model.hidden) if recipe.model.vision.layers else None
        tower = [self.vision] if self.vision else []
        self.engine = (Engine if native else ZeroEngine)([*self.parts, *tower], [*roots, *tower], mesh, dtype, recipe)
        self.optimizer = Optimizer(recipe.optim, self.engine.buckets, dtype, mesh.device)
        modules = [named for part in self.parts for named in part.named_modules()]
        self.moes = {name: module for name, module in modules if isinstance(module, LatentMoe)}
        self.mlas = {name: module for name, module in modules if isinstance(module, Mla)}
        on_kernels = mesh.device.type == "cuda" and path_for(mesh.device, dtype) != "reference"
        silent = mesh.experts.replicas.size == mesh.world.size  # a micro-batch then needs no other rank, unless by cp
        self.graphs = Graphs(mesh.device, enabled=recipe.run.graphs and on_kernels and silent and native)
        self.loss = torch.zeros((), dtype=torch.float64, device=mesh.device)
        self.mtp_loss = prediction.loss if (prediction := self.parts[-1].prediction) else torch.zeros_like(self.loss)
        self.slot: Slot | None = None
        self.uncompiled, self.replaying = on_kernels, False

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
        torch._foreach_zero_([self.loss, self.mtp_loss, *tallies, *(mla.peak_logit for mla in self.mlas.values())])
        self._pass(micros)
        norm, work, world = self.engine.reduce_grads(), total_work(micros, self.mesh), self.mesh.world
        apart = self._apart(work)
        figures = torch.stack([world.sum_(self.loss), norm, *world.max_(self._extremes()), *apart.values()])
        loss, norm, load, peak, *rest = figures.tolist()
        labels = max(work.labels, 1)
        return Outcome(loss / labels, norm / labels, load, peak, work, dict(zip(apart, rest, strict=True)))

    def update(self, outcome: Outcome, lr: float) -> None:
        clip = min(1, self.recipe.optim.clip_norm / (outcome.grad_norm + 1e-6))
        rates = torch.tensor([lr, clip / max(outcome.work.labels, 1)], dtype=wide_dtype(self.dtype))
        self.graphs.run("update" if self.replaying and self.mesh.world.size == 1 else None, self._update, rates)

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
        training = torch.is_grad_enabled()
        for part in self.parts:
            part.train(training)
        for moe in self.moes.values():  # held-out text is scored as an MXFP4 export would score it
            moe.routed.rounding = Rounding(weights=micros[0].quantised, inputs=micros[0].quantised and training)
        policy = activation_policy(self.parts, micros[0].activations)
        with encoded(self.vision, micros, self.mesh, self.recipe.run) as visuals, policy:
            (self._pipelined if self.mesh.pipeline.size > 1 else self._in_turn)(micros, visuals)

    def _pipelined(self, micros: Sequence[MicroBatch], visuals: Sequence[Tensor | None]) -> None:
        arguments = [
            (*micro.arguments(micro.columns.to(self.mesh.device, non_blocking=True)), visual)
            for micro, visual in zip(micros, visuals, strict=True)
        ]
        shape = len(arguments[0][0]), self.recipe.model.hidden
        self.loss += sum(loss.double() for loss in self.pipeline.run(arguments, shape, self.dtype, self.mesh.device))

    def _in_turn(self, micros: Sequence[MicroBatch], visuals: Sequence[Tensor | None]) -> None:
        first, tokens = micros[0], micros[0].columns.shape[1]
        replayable = torch.is_grad_enabled() and first.context.group.size == 1
        self.replaying = replayable and self.graphs.enabled and Policy.parse(first.activations).replayable
        if not self.replaying:
            self.graphs.free()
        elif visuals[0] is not None and not (self.slot and len(self.slot.tokens) == tokens):
            self.graphs.free()
            self.slot = Slot(visuals[0], tokens)
        for count, (micro, visual) in enumerate(zip(micros, visuals, strict=True), 1):
            key = (tokens, micro.row, micro.whole_rows, micro.activations, micro.quantised) if self.replaying else None
            with self.slot.holding(visual) if self.slot and key else nullcontext(visual) as held:
                self.graphs.run(key, partial(self._micro_batch, micro, held, count == len(micros)), micro.columns)

    def _micro_batch(self, micro: MicroBatch, visual: Tensor | None, last: bool, columns: Tensor) -> None:
        loss = self.parts[0](*micro.arguments(columns), visual)
        if loss.requires_grad:
            self.engine.backward(loss, last)
        self.loss += loss.detach()

    def _apart(self, work: Work) -> dict[str, Tensor]:
        figures = {}
        if self.recipe.model.mtp:
            figures["mtp_loss"] = self.mesh.world.sum_(self.mtp_loss.double()) / max(work.later_labels, 1)
        if self.vision:  # every rank has the whole of its gradient by now
            norms = [self.engine.norm(bucket) for bucket in self.engine.buckets if bucket.role.everywhere]
            figures["vision_grad_norm"] = torch.stack(norms).norm() / max(work.labels, 1)
        return figures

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
