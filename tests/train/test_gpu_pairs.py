"""Replayed steps against eager ones, with a tower, a prediction layer, quantised stages and changes of policy."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from k3train.ops.dispatch import forced
from k3train.parallel.mesh import Mesh
from k3train.train.batches import stage_batches
from k3train.train.trainer import Trainer
from k3train.train.warm_up import compile_ahead
from tests.ops.compare import needs_gpu, relative_rms
from tests.parallel.test_images import QUANTISED, STEPS, TOWER, read
from tests.support import ALONE, tiny

# Each stage's policy, whether it is quantised, its rows in a micro-batch, and whether its steps are replayed.
STAGES = [
    ("keep", False, 1, True),
    ("keep", True, 1, True),
    ("fp8", True, 2, True),
    ("recompute+offload", True, 1, False),
    ("keep", True, 1, True),
]
# The narrowest at which fp8 takes the dense products, the experts' and the tower's.
WIDE = (
    *("model=k3_small", "model.hidden=1024", "model.dense_width=1024", "model.latent=512", "model.expert_width=512"),
    *("model.experts=8", "model.vision={layers:1,hidden:1024,heads:2,head_dim:32,mlp_width:1024}"),
)


def trainers(model, length, mesh, dtype):
    stage = f"length:{length},batch:{3 * length},tokens:{3 * length}"
    settings = [
        *(*model, "model.layers=2", "model.mtp=true", "run.patches=64"),
        f"curriculum.stages=[{','.join(f'{{{stage},quantised:{quantised}}}' for _, quantised, *_ in STAGES)}]",
        f"run.activations={[policy for policy, *_ in STAGES]}",
        f"run.micro_batch={[rows * length for _, _, rows, _ in STAGES]}",
    ]
    return [Trainer(tiny(*settings, f"run.graphs={graphs}"), mesh, dtype) for graphs in (True, False)]


def assert_alike(found, expected, limit, where):
    errors = {name: relative_rms(found[name], wanted) for name, wanted in expected.items()}
    assert not (past := {name: error for name, error in errors.items() if not error <= limit}), (where, past)


def compare(replayed, eager, limit):
    """Some GPU sums have no fixed order, so both update from one gradient and go on from one state."""
    recipe, outcomes = eager.recipe, []
    for index, (*_, replays) in enumerate(STAGES):
        for items in (*STEPS, STEPS[0]):
            rows = partial(read, items, length=recipe.curriculum.stages[index].length)
            micros, where = stage_batches(recipe, index, eager.mesh, rows), (index, items)
            found, expected = replayed.gradients(micros), eager.gradients(micros)
            assert found[:4] == pytest.approx(expected[:4], rel=limit), where
            assert found.apart == pytest.approx(expected.apart, rel=limit), where
            assert bool(found.apart["vision_grad_norm"]) == bool(items)
            assert_alike(replayed.engine.grads, eager.engine.grads, limit, where)
            torch._foreach_copy_(*(list(trainer.engine.grads.values()) for trainer in (replayed, eager)))
            before = {name: x.clone() for name, x in eager.state().items()}
            for trainer in (replayed, eager):
                trainer.update(expected, 1e-3 / (1 + len(outcomes)))
            changes = ({name: x - before[name] for name, x in t.state().items()} for t in (replayed, eager))
            assert_alike(*changes, limit, where)
            torch._foreach_copy_(*(list(trainer.state().values()) for trainer in (replayed, eager)))
            replayed.engine.refresh_weights()
            outcomes.append(expected)
        assert len(replayed.graphs.recorded) == 2 * replays and not eager.graphs.recorded  # the passes and the update
        if index % 2:  # scoring frees the graphs, so the other stages meet those of the stage before
            assert replayed.score(micros)[0] == pytest.approx(eager.score(micros)[0], rel=limit)
    return outcomes


@needs_gpu
def test_cuda_graphs_in_bf16_and_in_fp8():
    mesh, outcomes = Mesh.alone(torch.device("cuda", 0)), []
    for path in (None, "fp8"):
        with forced(path):
            compile_ahead(tiny(*WIDE).model, mesh.device)
            outcomes.append(compare(*trainers(WIDE, 256, mesh, torch.bfloat16), 0.01))
    bf16, fp8 = outcomes
    assert fp8[0].loss != bf16[0].loss
    assert [outcome.loss for outcome in fp8] == pytest.approx([outcome.loss for outcome in bf16], rel=0.1)
    assert (fp8[0].grad_norm, *fp8[0].apart.values()) == pytest.approx(
        (bf16[0].grad_norm, *bf16[0].apart.values()), 0.1
    )


def test_a_replay_needs_nothing_but_its_slots():
    """In place of a graph, the call that it would have recorded is made again, with all that it held then."""
    replayed, eager = trainers([TOWER, *QUANTISED[1:]], 21, ALONE, torch.float64)
    graphs = replayed.graphs

    def record(key, function, like):
        graphs.recorded[key] = SimpleNamespace(replay=partial(function, slot := torch.empty_like(like))), slot
        return graphs.recorded[key]

    graphs.enabled, graphs._record = True, record
    compare(replayed, eager, 1e-10)
