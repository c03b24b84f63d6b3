"""How the layers are cut into pipeline stages, and a step's rows into micro-batches."""

from k3train.config.model import ModelConfig
from k3train.config.recipe import Recipe
from k3train.model.counts import count_head, count_layer, count_mtp
from k3train.parallel.pipeline import Cut, balanced_stages


def stage_spans(recipe: Recipe) -> list[range]:
    """The layers of each pipeline stage, balanced by FLOPs at the length that takes the most tokens."""
    length = max(recipe.curriculum.stages, key=lambda stage: stage.tokens).length
    counts = [count_layer(recipe.model, index) for index in range(recipe.model.layers)]
    counts[-1] += count_head(recipe.model) + count_mtp(recipe.model)
    costs = [count.flops(tokens=1, pairs=length / 2) for count in counts]
    return balanced_stages(costs, recipe.parallel.pp * recipe.parallel.interleave)


def cut_before(layer: int, config: ModelConfig) -> Cut:
    """The embedding and the closed blocks are final. An open block's running sum follows them."""
    if not config.attnres:
        return Cut(tensors=1, final=0)
    return Cut(tensors=1 + -(-layer // config.block), final=1 + layer // config.block)


def split_rows(rows: int, most_rows: int, data_ranks: int, depth: int) -> tuple[int, int]:
    """How many micro-batches a rank takes, and the rows in each. Pipeline schedules take whole rounds of `depth`."""
    share = -(-rows // data_ranks)
    count = depth * -(-share // (depth * max(most_rows, 1)))
    return count, -(-share // count)
