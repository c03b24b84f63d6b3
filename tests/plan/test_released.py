"""The 2.8T recipe on 4,096 H100s: single ranks of it, built on meta tensors with a process group that sends nothing."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.testing._internal.distributed.fake_pg import FakeStore

from k3train.config.load import load_recipe
from k3train.data import Batch
from k3train.model.counts import count
from k3train.parallel.group import Group
from k3train.parallel.mesh import arrange
from k3train.plan.choose import Planner
from k3train.plan.machines import H100
from k3train.plan.memory import resident
from k3train.plan.settle import settled
from k3train.train.batches import stage_batches
from k3train.train.trainer import Trainer

RANKS, META = 4096, torch.device("meta")


@pytest.fixture
def recipe():
    recipe = load_recipe(["recipe=k3_2p8t"])
    recipe.parallel.check(RANKS, recipe.model.layers, recipe.model.experts)
    recipe.run = settled(recipe, RANKS, H100)
    return recipe


@pytest.fixture
def mesh(recipe, rank):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=RANKS)
    with patch.object(dist, "new_group"):  # the checkpoints' group, which is gloo's
        yield arrange(Group(dist.group.WORLD, rank, RANKS), recipe.parallel, META)
    dist.destroy_process_group()


def test_every_stage_fits_and_every_parameter_has_a_place(recipe):
    planner = Planner.of(recipe, RANKS, H100)
    assert [plan.fits for plan in planner.plans()] == [True] * 4
    pieces = [piece for rank in range(recipe.parallel.pp) for piece in planner.layout.pieces(rank)]
    shares = [share for piece in pieces + planner.layout.towers for share in planner.layout.shares(piece)]
    biases = recipe.model.experts * sum(piece.routes for piece in pieces)
    assert sum(share.used * share.split for share in shares) + biases == count(recipe.model).parameters


@pytest.mark.parametrize("rank", [0, 3968], ids=["the first stage", "the last stage"])
def test_a_rank_is_built_and_sharded_as_planned(recipe, mesh):
    trainer, planner = Trainer(recipe, mesh, torch.bfloat16), Planner.of(recipe, RANKS, H100)
    buckets, planned = trainer.engine.buckets, resident(*planner, mesh.pipeline.rank)
    copies = sum(bucket.weight.nbytes for bucket in buckets if bucket.weight is not bucket.master)
    assert sum(bucket.master.nbytes for bucket in buckets) + copies == planned.weights
    assert sum(bucket.grad.nbytes for bucket in buckets) == planned.gradients
    assert sum(x.nbytes for bucket in buckets for x in bucket.moments.values()) == planned.optimiser
    assert all(isinstance(layer, FSDPModule) for part in trainer.parts for layer in part.layers.values())
    gathered = sum(shard.numel() for shard in trainer.engine.shards.values())
    assert planned.gathered == pytest.approx(6 * gathered, rel=0.02)  # bf16 weights and fp32 gradients

    for index, (stage, plan) in enumerate(zip(recipe.curriculum.stages, planner.plans(), strict=True)):
        zeros = np.zeros((1, stage.length), np.int32)
        batch = Batch(zeros, zeros, zeros, zeros == 0, 0)
        with patch("k3train.train.batches._flatten") as flatten:
            micros = stage_batches(recipe, index, mesh, lambda rows, batch=batch: len(rows) == 1 and batch)
        context = flatten.call_args.args[2]
        assert (len(micros), stage.length // context.group.size) == (plan.option.passes, plan.option.work.tokens)
