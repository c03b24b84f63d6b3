"""Builds this rank's parts of the model, and applies pipeline and expert parallelism to them from outside."""

from k3train.config.recipe import Recipe
from k3train.model.moe import RoutedExperts
from k3train.model.stack import K3
from k3train.parallel.experts import Dispatcher
from k3train.parallel.mesh import Mesh
from k3train.parallel.pipeline import Pipeline
from k3train.plan.stages import cut_before, stage_spans


def build_parts(recipe: Recipe, mesh: Mesh) -> tuple[list[K3], Pipeline]:
    spans = stage_spans(recipe)
    parts = [K3(recipe.model, span) for span in spans[mesh.pipeline.rank :: mesh.pipeline.size]]
    parallel = recipe.parallel
    dispatcher = Dispatcher(mesh.experts.split, parallel.balanced, parallel.transport, parallel.timeout)
    for part in parts:
        if part.prediction:
            part.prediction.weight = recipe.optim.mtp_weight
        for module in part.modules():
            if isinstance(module, RoutedExperts):
                module.dispatcher = dispatcher
    return parts, Pipeline(parts, [cut_before(span.start, recipe.model) for span in spans[1:]], mesh.pipeline)
