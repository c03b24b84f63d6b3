"""Makes one trainer choose the experts that another chose for the same tokens, however the two cut the batch."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from k3train.data import Batch
from k3train.model.moe import LatentMoe
from k3train.model.packing import Packing
from k3train.ops.router import route
from k3train.train.batches import stage_batches
from k3train.train.trainer import Trainer

# The storage of a micro-batch's `real` -> where its tokens lie in the step's batch.
Places = dict[torch.UntypedStorage, Tensor]


def share_routes(leader: Trainer, follower: Trainer, stage: int) -> None:
    """For one step of this curriculum stage, which the leader must take first and on all of the batch."""
    recipe = leader.recipe
    recorded, replayed = _places(leader, stage), _places(follower, stage)
    for name, moe in follower.moes.items():
        routes = torch.arange(recipe.model.top_k, dtype=torch.int32, device=leader.mesh.device)
        routes = routes.repeat(recipe.curriculum.stages[stage].batch + 1, 1)
        vars(leader.moes[name])["choose"] = partial(_record, leader.moes[name], routes, _in_turn(recorded))
        vars(moe)["choose"] = partial(_replay, moe, routes, _in_turn(replayed))


def _record(moe: LatentMoe, routes: Tensor, places: Places, logits: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    weights, chosen = LatentMoe.choose(moe, logits, packing)
    routes[_where(places, packing.real)] = chosen
    return weights, chosen


def _replay(moe: LatentMoe, routes: Tensor, places: Places, logits: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
    allowed = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, routes[_where(places, packing.real)].long(), True)
    return route(logits.where(allowed, -torch.inf), torch.zeros_like(moe.bias), moe.config.top_k)


def _where(places: Places, real: Tensor) -> Tensor:
    """A layer sees a slice of its micro-batch's `real`: a context rank's shard, or a segment of that."""
    return places[real.untyped_storage()][real.storage_offset() :][: len(real)]


def _in_turn(places: list[Tensor]) -> Places:
    """A layer meets micro-batches in order, and meets one again if it recomputes."""
    return defaultdict(iter(places).__next__)


def _places(trainer: Trainer, index: int) -> list[Tensor]:
    """For each of this rank's micro-batches, where its tokens lie in the step's batch, from 1. 0 is added padding."""
    stage = trainer.recipe.curriculum.stages[index]

    def read(rows: Sequence[int]) -> Batch:
        places = np.add.outer(np.multiply(rows, stage.length), np.arange(1, stage.length + 1)).astype(np.int32)
        places[places > stage.batch] = 0
        return Batch(places, places, np.zeros_like(places), places > 0, 0)

    micros = stage_batches(trainer.recipe, index, trainer.mesh, read)
    return [micro.columns[0].to(trainer.mesh.device) for micro in micros]
