"""Each policy against keeping everything: the gradients, and the memory that it takes."""

from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.runtime.interpreter import InterpretedFunction

from k3train.activations import activation_policy, shelves
from k3train.config.activations import Policy
from k3train.errors import UserError
from k3train.model import head_groups
from k3train.model.attnres import Residuals
from k3train.model.packing import Packing
from k3train.ops.rehearsal import rehearsing
from k3train.parallel.mesh import Mesh
from k3train.plan.live import LiveBytes
from tests.ops.compare import needs_gpu, relative_rms
from tests.support import assert_close, copies, draw_documents, packed, tiny_trainer

SMALL = "model.layers=3", "model.block=2", "model.mtp=true"


@cache
def trainer_of(*given, dtype=torch.float64, device="cpu"):
    return tiny_trainer(*given, dtype=dtype, mesh=Mesh.alone(torch.device(device)))


def step(trainer, policy, rows, length):
    """The loss and gradients, and the layers' statistics."""
    documents = [draw_documents(*row, seed=seed) for seed, row in enumerate(rows)]
    micros = packed(documents, length, 2, trainer.mesh)
    outcome = trainer.gradients([micro._replace(activations=policy) for micro in micros])
    figures = {"loss": outcome.loss, "peak logit": outcome.peak_logit, **outcome.apart}
    counts = {name: moe.histogram for name, moe in trainer.moes.items()}
    return copies(trainer.engine.grads), copies(counts) | {n: torch.tensor(x).double() for n, x in figures.items()}


def assert_unchanged(trainer, policy, rows, length):
    for found, expected in zip(*(step(trainer, name, rows, length) for name in (policy, "keep")), strict=True):
        assert_close(found, expected, 1e-10)


@pytest.mark.parametrize("policy", ["recompute", "offload", "recompute+offload", "segment:8+offload", "segment:2"])
def test_gradients_are_unchanged(policy, monkeypatch):
    monkeypatch.setattr(shelves, "PAGE", 1000)
    assert_unchanged(trainer_of(*SMALL), policy, [(12,), (5, 1, 4), (2,)], 12)


@settings(max_examples=8)
@given(st.lists(st.lists(st.integers(2, 20), min_size=1, max_size=3), min_size=1, max_size=2), st.integers(9, 70))
def test_segments_may_end_anywhere(rows, segment):
    assert_unchanged(trainer_of(*SMALL), f"segment:{segment}", rows, max(map(sum, rows)))


def test_segments_without_attnres():
    assert_unchanged(tiny_trainer("model.layers=2", "model.attnres=false"), "segment:5+offload", [(12,)], 12)


def test_fp8_moves_each_gradient_by_less_than_3_percent():
    trainer = tiny_trainer("model=k3_small", "model.init_std=0.02", dtype=torch.float32)
    (exact, figures), (rounded, same), (offloaded, _) = (
        step(trainer, policy, [(100, 28), (128,)], 128) for policy in ("keep", "fp8", "fp8+offload")
    )
    assert_close(same, figures, 0)
    assert_close(offloaded, rounded, 0)
    assert 0.001 < max(map(relative_rms, rounded.values(), exact.values())) < 0.03


def test_fp8_leaves_the_inputs_of_attention_exact():
    """Even where it expands them again, as under context parallelism."""

    def attend(residuals, packing):
        x = residuals.sources[0]
        return Residuals(head_groups.latent_attention(x, x, x[:, :8], ups, 2, 2, packing.key_ranges)[0])

    leaf, ups = torch.randn(20, 32, requires_grad=True), [torch.randn(2 * size, 32) for size in (24, 16, 16)]
    forwards = attend, partial(shelves.Shelves(Policy(fp8=True)).run, attend, True)
    outputs = (forward(Residuals((leaf + 0,)), Packing.of_rows(1, 20, leaf.device)) for forward in forwards)
    assert torch.equal(*(torch.autograd.grad(sum(output.sources).sum(), leaf)[0] for output in outputs))


def test_attention_runs_once_in_head_groups(monkeypatch):
    heads, attention = [], head_groups.attention
    monkeypatch.setattr(head_groups, "attention", lambda q, *rest: heads.append(q.shape[1]) or attention(q, *rest))
    step(trainer_of(*SMALL), "segment:8", [(16,)], 16)
    assert heads == [2, 2] * 2  # in the last layer, and in the prediction layer


def test_memory_of_each_policy(monkeypatch):
    """Of a micro-batch of `k3_1b` on the kernels, counted on meta tensors in units of one [tokens, hidden] tensor."""

    def peak(policy, tokens=32_768):
        ids = torch.empty(tokens, dtype=torch.int32, device="meta")
        with rehearsing(), LiveBytes() as live, activation_policy([model], policy):
            model(ids, ids, Packing.of(ids, ids.bool(), tokens, whole_rows=True)).backward()
        return live.peak / (tokens * 1024 * 2)

    monkeypatch.setattr(shelves, "_on_host", lambda x: torch.empty((), dtype=x.dtype).expand(x.shape))
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    model = trainer_of("model=k3_1b", "model.layers=8", "model.vocab=272", dtype=torch.bfloat16, device="meta").parts[0]
    keep, fp8, offload, recompute, segments, away = map(
        peak, ["keep", "fp8", "offload", "recompute", "segment:8192", "segment:8192+offload"]
    )
    assert fp8 < 0.8 * keep and offload < 0.4 * keep and recompute < 0.3 * keep
    assert segments < 0.7 * recompute and away < segments - 4


@needs_gpu
def test_on_the_kernels():
    """Segments round differently in bf16, so each policy is measured by its distance from fp32, on fixed routes."""

    def gradients(policy, dtype=torch.bfloat16):
        trainer = trainer_of("model=k3_small", "model.init_std=0.02", "run.graphs=false", dtype=dtype, device="cuda:0")
        for moe in trainer.moes.values():
            moe.bias[: moe.config.top_k] = 2
        return step(trainer, policy, [(4096,), (1000, 1, 2500), (3000,)], 4096)[0]

    def error(found, expected):
        return relative_rms(*(torch.cat([x.flatten() for x in grads.values()]) for grads in (found, expected)))

    exact, keep = gradients("keep", torch.float32), gradients("keep")
    for policy in ("keep", "fp8", "recompute", "segment:1000"):
        found = gradients(policy)
        assert_close(gradients(f"{policy}+offload"), found, 1e-5)  # the experts' fp32 sums have no fixed order
        assert error(found, keep) < 0.03 if policy == "fp8" else error(found, exact) < 1.2 * error(keep, exact)


@pytest.mark.parametrize("text", ["", "Keep", "segment:0", "segment:", "keep:8", "fp8+recompute", "offload+keep", 3])
def test_other_words_are_refused(text):
    with pytest.raises(UserError, match="is not known: use keep, fp8"):
        Policy.parse(text)


def test_graphs_hold_only_what_is_kept_on_the_device():
    words = "keep", "fp8", "recompute", "segment", "offload", "recompute+offload"
    assert [Policy.parse(text).replayable for text in words] == [True] * 2 + [False] * 4
