"""Builds this rank's parts of the model, and applies pipeline and expert parallelism to them from outside."""

from k3train.config.model import ModelConfig
from k3train.config.recipe import Recipe
from k3train.model.counts import count_head, count_layer
from k3train.model.moe import RoutedExperts
from k3train.model.stack import K3
from k3train.parallel.experts import Dispatcher
from k3train.parallel.mesh import Mesh
from k3train.parallel.pipeline import Cut, Pipeline, balanced_stages


def stage_spans(recipe: Recipe) -> list[range]:
    """The layers of each pipeline stage, balanced by FLOPs at the length that takes the most tokens."""
    length = max(recipe.curriculum.stages, key=lambda stage: stage.tokens).length
    counts = [count_layer(recipe.model, index) for index in range(recipe.model.layers)]
    counts[-1] += count_head(recipe.model)
    costs = [count.flops(tokens=1, pairs=length / 2) for count in counts]
    return balanced_stages(costs, recipe.parallel.pp * recipe.parallel.interleave)


def cut_before(layer: int, config: ModelConfig) -> Cut:
    """The embedding and the closed blocks are final. An open block's running sum follows them."""
    return Cut(tensors=1 + -(-layer // config.block), final=1 + layer // config.block)


def build_parts(recipe: Recipe, mesh: Mesh) -> tuple[list[K3], Pipeline]:
    spans = stage_spans(recipe)
    parts = [K3(recipe.model, span) for span in spans[mesh.pipeline.rank :: mesh.pipeline.size]]
    parallel = recipe.parallel
    dispatcher = Dispatcher(mesh.experts.split, parallel.balanced, parallel.transport, parallel.timeout)
    for part in parts:
        for module in part.modules():
            if isinstance(module, RoutedExperts):
                module.dispatcher = dispatcher
    return parts, Pipeline(parts, [cut_before(span.start, recipe.model) for span in spans[1:]], mesh.pipeline)
