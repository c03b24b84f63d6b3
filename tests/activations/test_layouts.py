"""The policies under each parallel axis, and under all four."""

import pytest
import torch

from k3train.train.verify import report, verify
from tests.ops.compare import needs_gpu, relative_rms
from tests.parallel.test_corners import assert_parts_equal, micros_for, trainer_in
from tests.ranks import on_ranks
from tests.support import draw_documents, tiny, tiny_trainer


def compare(model, parallel, policies, lengths, length):
    """With one process that keeps everything. The micro-batches differ, so that a mix-up between them would show."""
    rows = [draw_documents(*row, seed=seed) for seed, row in enumerate(lengths)]
    alone = tiny_trainer(*model)
    expected = alone.gradients(micros_for(alone, rows, length))
    with trainer_in(*model, *(f"parallel.{setting}" for setting in parallel)) as trainer:
        for policy in policies:
            found = trainer.gradients([m._replace(activations=policy) for m in micros_for(trainer, rows, length)])
            assert found.loss == pytest.approx(expected.loss, rel=1e-12)
            for name, moe in trainer.moes.items():
                assert torch.equal(trainer.mesh.stage.sum_(moe.histogram), alone.moes[name].histogram)
            if "fp8" in policy:
                wanted = [trainer.engine.stored(name, alone.engine.grads[name]) for name in trainer.engine.grads]
                both = (torch.cat([x.flatten() for x in grads]) for grads in (trainer.engine.grads.values(), wanted))
                assert 0.001 < relative_rms(*both) < 0.03
            else:
                assert_parts_equal(trainer, trainer.engine.grads, alone.engine.grads, 1e-9)


def test_segments_of_a_shard_under_context_parallelism():
    """Shards of 24: a document over all ranks, boundaries on and beside cuts, and a last segment of two tokens."""
    rows = [(72,), (11, 14, 22, 25), (9,)]
    on_ranks(3, compare, ["model.layers=2"], ["cp=3"], ["segment:11"], rows, 72)


def test_all_four_axes():
    parallel = ["pp=2", "interleave=2", "ep=2", "cp=2", "shard=0"]
    policies = ["segment:7+offload", "fp8+offload"]
    rows = [(24,), (5, 9), (2,), (), (7, 17)]
    on_ranks(8, compare, ["model.layers=4", "model.init_std=0.1"], parallel, policies, rows, 24)


def test_experts_that_are_gathered_for_each_segment():
    """Without a pipeline, sharded weights are freed after each use."""
    on_ranks(4, compare, ["model.layers=2"], ["ep=2", "shard=0"], ["segment:9+offload"], [(24,), (5, 19)], 24)


@needs_gpu
def test_the_kernels_over_nccl():
    settings = ["curriculum.stages=[{length:1024,batch:4096,tokens:8192}]", "run.activations=segment:200+offload"]
    recipe = tiny(
        "model=k3_small", "run.device=cuda", "run.micro_batch=512", "parallel.pp=2", "parallel.cp=2", *settings
    )
    differences = on_ranks(4, verify, recipe)[0]
    assert differences and all(difference.within_limit for difference in differences), report(differences)
