"""Vision and multi-token prediction under each layout, against one process, on batches made to be awkward."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from k3train.data import Batch, Item
from k3train.parallel.config import ParallelConfig
from k3train.parallel.images import balanced_ranks
from k3train.parallel.mesh import arrange, world_group
from k3train.train.batches import stage_batches
from k3train.train.trainer import Trainer
from k3train.train.verify import Pair, report
from tests.model.test_ablations import BASELINE
from tests.ranks import on_ranks
from tests.support import ALONE, assert_close, copies, tiny

LENGTH = 21
TOWER = "model.vision={layers:1,hidden:16,heads:2,head_dim:8,mlp_width:24,table_rows:3,table_columns:5}"
SETTINGS = (
    *(TOWER, "model.mtp=true", "model.layers=2", "model.init_std=0.1", "run.patches=30", "run.micro_batch=21"),
    f"curriculum.stages=[{{length:{LENGTH},batch:{3 * LENGTH},tokens:{3 * LENGTH}}}]",
)
# The row, start and grid of each item: several, some across shards; then fewer than there are ranks; then none.
STEPS = [
    [(0, 1, (1, 2, 4)), (0, 9, (3, 4, 4)), (0, 16, (1, 2, 2)), (2, 9, (1, 6, 6)), (2, 19, (2, 2, 2))],
    [(1, 10, (1, 2, 6))],
    [],
]


def read(items, rows, length=LENGTH):
    """Three rows, each of a document of 8 tokens and one of the rest. Other rows are padding."""
    generator, rows = np.random.default_rng(0), np.array(rows)
    text, real = generator.integers(256, size=(3, length + 1))[rows % 3], (rows < 3)[:, None].repeat(length, 1)
    labels, found = np.where(real, text[:, 1:], -100), []
    for row, start, grid in items:
        pixels = generator.integers(256, size=(np.prod(grid), 3, 14, 14), dtype=np.uint8)
        for index in np.flatnonzero(rows == row):
            found.append(Item(index, start, grid, pixels.copy))
            labels[index, start - 1 :][: found[-1].tokens] = -100
    return Batch(text[:, :-1], labels, 8 * (np.arange(length) >= 8) * real, real, 0, found)


def compare(dtype, layouts):
    """For each layout: its differences from one process, both sides' scores, and the patches that this rank took."""
    results = []
    with world_group(ALONE.device) as world:
        for settings in layouts:
            recipe, patches = tiny(*SETTINGS, *settings), []
            alone = Trainer(replace(recipe, parallel=ParallelConfig()), ALONE, dtype)
            layout = Trainer(recipe, arrange(world, recipe.parallel, ALONE.device), dtype)
            with layout.vision.register_forward_pre_hook(lambda _, given, seen=patches: seen.append(len(given[0]))):
                scores = [t.score(stage_batches(t.recipe, 0, t.mesh, partial(read, STEPS[0]))) for t in (alone, layout)]
            steps = [Pair(alone, layout).step(step, 0, partial(read, items)) for step, items in enumerate(STEPS)]
            results.append((list(chain(*steps)), [loss for loss, _ in scores], sum(patches)))
    return results


QUANTISED = "curriculum.stages.0.quantised=true", "model.latent=32", "model.expert_width=32"
EVERY_AXIS = "model.layers=4", "parallel.pp=2", "parallel.cp=2", "parallel.ep=2"
CASES = {
    "fp64": (3, torch.float64, [[], ["parallel.cp=3", "parallel.shard=0", "run.activations=recompute"]]),
    "every axis": (
        8,
        torch.float64,
        [
            [*EVERY_AXIS, "parallel.shard=0", "parallel.interleave=2", "model.vision.clips=divided", *QUANTISED],
            [*EVERY_AXIS, *BASELINE, "model.mtp=false"],
        ],
    ),
    "deepspeed": (
        2,
        torch.float32,
        [["parallel.engine=deepspeed", "optim.kind=adamw", "model.init_std=0.02", *QUANTISED]],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_layout_equals_one_process(case):
    if case == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    ranks, dtype, layouts = CASES[case]
    shares = {2: [52, 52], 3: [20, 36, 48], 8: [0, 0, 0, 4, 8, 8, 36, 48]}[ranks]
    for by_rank in zip(*on_ranks(ranks, compare, dtype, layouts), strict=True):
        differences, (expected, found), _ = by_rank[0]
        assert all(difference.within_limit for difference in differences), report(differences)
        assert {"vision_grad_norm", "tower.patch"} <= {difference.name for difference in differences}
        assert found == pytest.approx(expected, rel=1e-6)
        assert sorted(patches for *_, patches in by_rank) == shares


def first_step(*settings):
    trainer = Trainer(tiny(*SETTINGS, *settings), ALONE, torch.float64)
    return trainer, stage_batches(trainer.recipe, 0, ALONE, partial(read, STEPS[0]))


def test_the_step_gives_the_gradient_of_the_model_run_whole():
    trainer, micros = first_step()
    outcome, found = trainer.gradients(micros), copies(trainer.engine.grads)
    trainer.engine.zero_grads()
    for micro in micros:
        grids, pixels = torch.from_numpy(micro.pictures.table["grid"].copy()), micro.pictures.pixels.double()
        visual = trainer.vision(pixels / 127.5 - 1, grids) if len(grids) else None
        trainer.parts[0](*micro.arguments(micro.columns), visual).backward()
    assert_close(found, trainer.engine.grads, 1e-10)
    tower = torch.cat([found[name].flatten() for name in trainer.vision.declared])
    assert outcome.apart["vision_grad_norm"] == pytest.approx(tower.norm().item() / outcome.work.labels)
    assert 0 < outcome.apart["vision_grad_norm"] < outcome.grad_norm


@pytest.mark.parametrize("policy", ["graphs", "recompute", "segment:8+offload"])
def test_a_policy_or_a_graphs_slot_changes_nothing(policy):
    plain, micros = first_step()
    other, others = first_step(*[f"run.activations={policy}"] * (policy != "graphs"))
    if policy == "graphs":
        other.graphs.enabled, other.graphs.run = True, lambda key, function, argument: function(argument)
    assert other.gradients(others).apart == pytest.approx(plain.gradients(micros).apart, rel=1e-10)
    assert bool(other.passes.slot) == (policy == "graphs")
    assert_close(other.engine.grads, plain.engine.grads, 1e-10)


@given(st.lists(st.integers(1, 1000), min_size=1), st.integers(1, 9))
def test_no_rank_could_give_up_an_item_and_still_have_the_most(patches, ranks):
    patches = np.array(patches)
    chosen = balanced_ranks(patches, ranks)
    loads = np.bincount(chosen, patches, ranks)
    assert (loads[chosen] - patches <= loads.min()).all()
