"""The DeepSpeed engine against the native one. Importing DeepSpeed is slow, so each launch takes many settings."""

import gc
import math
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from k3train.errors import UserError
from k3train.parallel.config import ParallelConfig
from k3train.parallel.mesh import arrange
from k3train.train import zero
from k3train.train.checkpoint import open_checkpoint, step_folder
from k3train.train.folder import claimed
from k3train.train.loop import pretrain, steps
from k3train.train.run import Run
from k3train.train.setup import prepared
from k3train.train.trainer import Trainer
from k3train.train.verify import Pair, report
from tests.ranks import on_ranks
from tests.support import ALONE, ROOT, copies, draw_documents, packed, tiny

# Both kinds of clipping act; steps take several micro-batches, then leave ranks with padding alone; one width is odd.
COMMON = (
    "curriculum.stages=[{length:13,batch:91,tokens:273},{length:35,batch:35,tokens:70}]",
    *("optim.kind=adamw", "optim.clip_norm=0.1", "optim.clip_logit=2", "run.micro_batch=20", "eval.tokens=70"),
    *("model.layers=2", "model.experts=5", "model.q_rank=21", "checkpoint.milestones=[2]"),
)
DEEPSPEED = "parallel.engine=deepspeed"
ZERO_1, ZERO_2, OFFLOAD = (DEEPSPEED, "parallel.zero=1"), (DEEPSPEED,), "parallel.offload=true"
MODES = [ZERO_1, ZERO_2, (*ZERO_1, OFFLOAD), (*ZERO_2, OFFLOAD)]


@pytest.fixture
def recipe(corpus, tmp_path):
    return partial(named_recipe, corpus, tmp_path)


def named_recipe(corpus, folder, name, *settings):
    return tiny(*COMMON, f"data.path={corpus}", f"run.dir={folder / name}", *settings)


def train(launches):
    """Each recipe in turn, from a copy of the checkpoint beside it if there is one. Returns each one's figures."""
    zero.REDUCED_AT_ONCE = 5000  # several reductions in a backward pass, and some matrices that are larger
    results = []
    with prepared(launches[0][0]) as (store, loader, mesh, dtype):
        for recipe, checkpoint in launches:
            folder = Path(recipe.run.dir)
            if checkpoint and mesh.leads:
                shutil.copytree(checkpoint, folder / "checkpoints" / checkpoint.name)
            with claimed(folder, mesh):
                run = Run(recipe, store, loader, arrange(mesh.world, recipe.parallel, mesh.device), dtype)
                rows = list(steps(run, lambda: False))
            results.append([[row.get(name, 0) for name in ("step", "loss", "grad_norm", "val_loss")] for row in rows])
    return results


def last_state(recipe):
    state = Trainer(replace(recipe, parallel=ParallelConfig()), ALONE, torch.float32).state()
    open_checkpoint(Path(recipe.run.dir), 5).load(state)
    return state


def assert_same_end(recipe, expected):
    """Relative L2. AdamW's step hardly depends on the gradient's scale, but its moments do."""
    found, wanted = last_state(recipe), last_state(expected)
    for kind in ("model", "mean", "variance", "updates"):
        x, y = (torch.cat([s[name].flatten() for name in wanted if name.startswith(kind)]) for s in (found, wanted))
        assert (x - y).norm() <= 1e-4 * y.norm(), (recipe.run.dir, kind)


@pytest.mark.parametrize(
    ("ranks", "layouts"),
    [
        (1, [(*ZERO_2, OFFLOAD)]),
        (2, [*MODES, (*ZERO_1, "parallel.cp=2"), (*ZERO_2, "parallel.cp=2")]),
        (4, [ZERO_1, (*ZERO_1, "parallel.cp=2"), (*ZERO_2, "parallel.cp=[1,2]", "run.activations=recompute")]),
    ],
)
def test_five_steps_match_the_native_engine_and_each_resumes_the_other(recipe, tmp_path, ranks, layouts):
    native = recipe("native")
    launches = [(native, None), *((recipe(f"zero {i}", *layout), None) for i, layout in enumerate(layouts))]
    launches += [
        (recipe("zero from native", *layouts[-1]), step_folder(tmp_path / "native", 2)),
        (recipe("native from zero", "parallel.shard=0"), step_folder(tmp_path / "zero 0", 2)),
    ]
    expected, *others = on_ranks(ranks, train, launches)[0]
    assert [len(rows) for rows in others] == [5] * len(layouts) + [3, 3]
    for rows, (other, _) in zip(others, launches[1:], strict=True):
        assert rows == [pytest.approx(row, rel=1e-4) for row in expected[-len(rows) :]]
        assert_same_end(other, native)


def test_initial_weights_skipped_batches_and_resuming_exactly(recipe, tmp_path):
    pretrain(recipe("first", "optim.kind=muon", "run.stop_step=2"))
    settings = (f"run.init_from={tmp_path / 'first'}", "run.skip=[[2,2],[4,4]]")
    pretrain(native := recipe("native", *settings))
    whole, resumed = (recipe(name, *settings, *ZERO_2, OFFLOAD) for name in ("whole", "resumed"))
    on_ranks(3, train, [(whole, None), (resumed, step_folder(tmp_path / "whole", 2))])
    assert_same_end(whole, native)
    assert_equal(last_state(resumed), last_state(whole))


def assert_equal(found, expected):
    assert all(torch.equal(x, expected[name]) for name, x in found.items())


def check_modes(recipes):
    with prepared(recipes[0]) as (_, loader, mesh, _):
        for recipe in recipes:
            for dtype in (torch.float32, torch.bfloat16):
                gc.freeze()  # DeepSpeed collects garbage for each group of parameters
                alone = Trainer(replace(recipe, parallel=ParallelConfig()), ALONE, dtype)
                trainer = Trainer(recipe, mesh, dtype)
                check_a_non_finite_step(trainer)
                for step in (1, 2):
                    differences = Pair(alone, trainer).step(step, 0, partial(loader.batch, step))
                    assert all(difference.within_limit for difference in differences), report(differences)
                check_storage(trainer, alone)


def check_a_non_finite_step(trainer):
    """On one rank alone. The steps after it show that none of its gradient is left."""

    def state():
        return {name: x.to_local() if hasattr(x, "to_local") else x for name, x in trainer.state().items()}

    before, gain = copies(state()), trainer.engine.weights["before_head.gain"]
    gain[0] = math.inf if trainer.mesh.leads else 1
    assert not trainer.step(packed([draw_documents(9)] * 4, 9, 1, trainer.mesh), 0.01).finite
    gain[0] = 1
    assert_equal(state(), before)


def check_storage(trainer, alone):
    for name, parameter in trainer.parts[0].named_parameters():
        assert torch.equal(parameter, alone.engine.weights[name]), name
    held = trainer.mesh.world.collect(sum(len(bucket.master) for bucket in trainer.engine.partitions))
    assert max(held) < 0.6 * sum(held)


def test_every_mode_passes_verify_after_a_non_finite_step(recipe):
    on_ranks(2, check_modes, [recipe("unused", *mode) for mode in MODES])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((DEEPSPEED, "optim.kind=muon"), "cannot do optim.kind=muon: set optim.kind=adamw"),
        ((DEEPSPEED, "parallel.pp=2", "parallel.ep=5"), "set parallel.pp=1 parallel.ep=1, or parallel.engine=native"),
        ((DEEPSPEED, "parallel.shard=0"), "set parallel.shard=1"),
        ((DEEPSPEED, "precision=fp64"), "set precision=fp32"),
        ((DEEPSPEED, "parallel.zero=3"), "use 1 or 2"),
        ((DEEPSPEED,), "pip install 'deepspeed"),
        ((OFFLOAD,), "add parallel.engine=deepspeed"),
        (("parallel.zero=2",), "add parallel.engine=deepspeed"),
        (("optim.kind=adam",), "use one of muon, adamw"),
    ],
)
def test_what_cannot_be_done_is_refused_with_the_fix(recipe, tmp_path, monkeypatch, settings, message):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UserError, match=message):
        pretrain(recipe("refused", *settings))
    assert not (tmp_path / "refused").exists()


def test_a_checkpoint_of_the_other_optimiser_is_refused(recipe, tmp_path):
    pretrain(recipe("new", "run.stop_step=1"))
    with pytest.raises(UserError, match=r"optim\.kind was adamw and is now muon"):
        pretrain(recipe("new", "optim.kind=muon"))
    shutil.copytree(ROOT / "tests/train/runs/version-1", tmp_path / "old")  # it names no kind
    with pytest.raises(UserError, match=r"optim\.kind was muon and is now adamw"):
        pretrain(recipe("old"))
