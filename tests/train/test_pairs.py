"""Features that were built apart, together: one run that changes its layout as it goes, against one plain process.

The run starts from another's weights and has a tower and K2's variants. Each layout resumes from the
one before and takes a step under each policy. test_gpu_pairs.py has CUDA graphs and fp8 products.
"""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from k3train.errors import UserError
from k3train.parallel.config import ParallelConfig
from k3train.parallel.mesh import arrange
from k3train.train import run as runs
from k3train.train.batches import stage_batches
from k3train.train.checkpoint import open_checkpoint
from k3train.train.folder import claimed
from k3train.train.loop import steps
from k3train.train.setup import prepared
from k3train.train.trainer import Trainer
from k3train.train.verify import verify
from tests.model.test_ablations import BASELINE
from tests.ops.compare import relative_rms
from tests.parallel.test_images import QUANTISED, SETTINGS, STEPS, TOWER, read
from tests.ranks import on_ranks
from tests.support import ALONE, tiny
from tests.train.test_vision_runs import MODEL, captions  # noqa: F401

POLICIES = "offload", "segment:24"
WITH_MTP = *(setting for setting in BASELINE if "attnres" not in setting), "model.mtp=true"
PP, CP, EP, SHARD, DEEPSPEED = (f"parallel.{x}" for x in ("pp=2", "cp=2", "ep=2", "shard=0", "engine=deepspeed"))
# Only fp64 keeps two quantised runs together over several steps; test_images.py has DeepSpeed take single ones.
CASES = {
    "native": (4, ["precision=fp64", *QUANTISED, *WITH_MTP, "model.pattern=K"], [[PP, EP], [CP, SHARD]], 1e-9),
    "deepspeed": (2, ["optim.kind=adamw", *BASELINE], [[DEEPSPEED], [DEEPSPEED, CP, "parallel.zero=1"]], 1e-3),
}


def train(recipes):
    """Each in turn. Returns the figures of all their steps."""
    rows, runs.usable_cores = [], lambda: 1
    with prepared(recipes[0]) as (store, loader, mesh, dtype):
        for recipe in recipes:
            with claimed(Path(recipe.run.dir), mesh):
                run = runs.Run(recipe, store, loader, arrange(mesh.world, recipe.parallel, mesh.device), dtype)
                with run.saver.thread:
                    rows += steps(run, lambda: False)
    names = "step", "loss", "grad_norm", "vision_grad_norm", "mtp_loss", "val_loss"
    return [[row.get(name, 0) for name in names] for row in rows]


def last_state(recipe):
    dtype = torch.float64 if recipe.precision == "fp64" else torch.float32
    open_checkpoint(Path(recipe.run.dir)).load(state := Trainer(recipe, ALONE, dtype).state())
    return state


def compare(data, folder, ranks, common, layouts, limit, policies=POLICIES):
    each = len(policies)
    stage = f"curriculum.stages=[{{length:64,batch:192,tokens:{192 * each * len(layouts)}}}]"
    common = *MODEL, TOWER, f"data.path={data}", "eval.tokens=128", stage, *common
    start = tiny(*common, f"run.dir={folder}/start", "run.stop_step=1")
    recipe = partial(tiny, *common, f"run.init_from={start.run.dir}")
    plain = recipe(f"run.dir={folder}/plain")
    changing = [
        recipe(f"run.dir={folder}/changing", *layout, f"run.activations={policy}", f"run.stop_step={step}")
        for index, layout in enumerate(layouts)
        for step, policy in enumerate(policies, each * index + 1)
    ]
    ((_, *expected),), (found, *_) = on_ranks(1, train, [start, plain]), on_ranks(ranks, train, changing)
    assert found == [pytest.approx(row, rel=limit) for row in expected]
    assert all(row[3] for row in found)
    found, expected = last_state(replace(changing[-1], parallel=ParallelConfig())), last_state(plain)
    for name, wanted in expected.items():  # the optimiser's moments among them, which are sums of the gradients
        assert relative_rms(found[name], wanted) <= limit, name


@pytest.mark.parametrize("case", CASES)
def test_a_run_that_changes_layout_and_policy_equals_a_plain_one(captions, tmp_path, case):  # noqa: F811
    if case == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    compare(captions, tmp_path, *CASES[case])


@pytest.mark.parametrize("variant", [(), WITH_MTP, (*BASELINE, "model.mtp=false")])
def test_activations_kept_in_fp8_leave_the_gradient_near(variant):
    grads = []
    for policy in ("keep", "fp8"):
        trainer = Trainer(tiny(*SETTINGS, *QUANTISED, *variant, f"run.activations={policy}"), ALONE, torch.float64)
        trainer.gradients(stage_batches(trainer.recipe, 0, ALONE, partial(read, STEPS[0])))
        grads.append(torch.cat([bucket.grad for bucket in trainer.engine.buckets]))
    assert 0.001 < relative_rms(*grads) < 0.03


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (["run.activations=[keep,keep,fp8+offload,keep]", "precision=fp64"], "run.activations=keep"),
        (["precision=fp8"], "precision=bf16"),
        ([*MODEL, "curriculum.stages.2.quantised=true"], "curriculum.stages.2.quantised=false"),
    ],
)
def test_verify_refuses_roundings_that_would_fail_a_right_layout(settings, fix):
    with pytest.raises(UserError, match=f"add {fix}\\. "):
        verify(tiny(*settings))
