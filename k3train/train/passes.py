"""Takes a step's micro-batches through the model: by the pipeline's schedule, or in turn, as CUDA graphs if it can."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from k3train.activations import activation_policy
from k3train.config.activations import Policy
from k3train.model.moe import RoutedExperts
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.ops.dispatch import path_for
from k3train.ops.experts import Rounding
from k3train.parallel.pipeline import Pipeline
from k3train.train.batches import MicroBatch
from k3train.train.encoder import Slot, encoded
from k3train.train.engine import Engine
from k3train.train.graphs import Graphs


class Passes:
    def __init__(self, parts: list[K3], pipeline: Pipeline, vision: Vision | None, engine: Engine) -> None:
        self.parts, self.pipeline, self.vision, self.engine = parts, pipeline, vision, engine
        self.recipe, self.mesh = recipe, mesh = engine.recipe, engine.mesh
        self.experts = [module for part in parts for module in part.modules() if isinstance(module, RoutedExperts)]
        on_kernels = mesh.device.type == "cuda" and path_for(mesh.device, engine.dtype) != "reference"
        # A micro-batch then needs no other rank, unless by cp.
        silent = mesh.experts.replicas.size == mesh.world.size and recipe.parallel.engine == "native"
        self.graphs = Graphs(mesh.device, enabled=recipe.run.graphs and on_kernels and silent)
        self.loss = torch.zeros((), dtype=torch.float64, device=mesh.device)
        self.slot: Slot | None = None
        self.replaying = False

    def __call__(self, micros: Sequence[MicroBatch]) -> Tensor:
        """The loss, summed over all ranks. Unless gradients are off, they and the layers' tallies add up too."""
        first, training = micros[0], torch.is_grad_enabled()
        self.loss.zero_()
        for part in self.parts:
            part.train(training)
        for experts in self.experts:  # held-out text is scored as an MXFP4 export would score it
            experts.rounding = Rounding(weights=first.quantised, inputs=first.quantised and training)
        policy = activation_policy(self.parts, first.activations)
        with encoded(self.vision, micros, self.mesh, self.recipe.run) as visuals, policy:
            (self._pipelined if self.mesh.pipeline.size > 1 else self._in_turn)(micros, visuals)
        return self.mesh.world.sum_(self.loss)

    def _pipelined(self, micros: Sequence[MicroBatch], visuals: Sequence[Tensor | None]) -> None:
        device = self.mesh.device
        arguments = [
            (*micro.arguments(micro.columns.to(device, non_blocking=True)), visual)
            for micro, visual in zip(micros, visuals, strict=True)
        ]
        shape = len(arguments[0][0]), self.recipe.model.hidden
        self.loss += sum(loss.double() for loss in self.pipeline.run(arguments, shape, self.engine.dtype, device))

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
