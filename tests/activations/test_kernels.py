"""The policies on the kernels, which add into the engine's sums and leave some weights' gradients until later.

A gradient that was lost or added twice there would raise no error. Triton's interpreter runs them in fp32.
"""

import pytest
import torch

from k3train.ops.dispatch import forced
from k3train.parallel.mesh import arrange, world_group
from tests.ops.compare import GPU, relative_rms
from tests.ranks import on_ranks
from tests.support import ALONE, assert_close, copies, draw_documents, packed, tiny, tiny_trainer

pytestmark = pytest.mark.skipif(GPU, reason="needs the interpreter")
MODEL = "model.layers=2", "model.experts=4", "model.kda_heads=1", "model.mla_heads=2"


def gradients(trainer, path, policy, rows):
    documents = [draw_documents(*row, seed=seed) for seed, row in enumerate(rows)]
    micros = packed(documents, sum(rows[0]), mesh=trainer.mesh, cp=trainer.recipe.cp(0))
    with forced(path):
        trainer.gradients([micro._replace(activations=policy) for micro in micros])
    return copies(trainer.engine.grads)


def compare(settings, policy, rows, mesh=ALONE):
    trainer = tiny_trainer(*MODEL, *settings, dtype=torch.float32, mesh=mesh)
    assert_close(gradients(trainer, "kernel", policy, rows), gradients(trainer, "reference", "keep", rows), 1e-4)


@pytest.mark.parametrize("policy", ["recompute", "segment:13+offload"])
def test_gradients_are_the_references(policy):
    compare(["model.mtp=true"], policy, [(9, 15)])


def test_segments_that_hold_several_rows_and_end_inside_one():
    """KDA's kernel scans rows side by side, and only the last one's state goes on."""
    compare([], "segment:80", [(64,), (64,)])


def test_fp8_loses_no_gradient():
    trainer = tiny_trainer(*MODEL, "model.mtp=true", dtype=torch.float32)
    exact, rounded = (gradients(trainer, *way, [(9, 15)]) for way in (("reference", "keep"), ("kernel", "fp8+offload")))
    names = [name for name, grad in exact.items() if grad.any() and grad.numel() > 1]  # `a_log` is a single number
    assert 0.001 < max(relative_rms(rounded[name], exact[name]) for name in names) < 0.03


def compare_in(*layout):
    with world_group(ALONE.device) as world:
        compare(layout, "segment:7+offload", [(19, 5)], arrange(world, tiny(*layout).parallel, ALONE.device))


def test_segments_under_context_and_expert_parallelism():
    on_ranks(2, compare_in, "parallel.cp=2", "parallel.ep=2")
