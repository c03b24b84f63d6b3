"""The update against the formulas, written out block by block."""

import math

import pytest
import torch

from k3train.config.optim import OptimConfig
from k3train.model import head_groups
from k3train.optim.muon import orthogonalise_
from k3train.optim.schedule import learning_rate
from tests.support import assert_close, copies, draw_documents, packed, tiny_trainer

ROWS = [draw_documents(9, 20, seed=1), draw_documents(31, seed=2), draw_documents(5, seed=3)]
BLOCK_ROWS = {"qkv": 16, "q_up": 24, "k_up": 16, "v_up": 16, "routed.gate_up": 16, "routed.down": 16}
BLOCK_ROWS |= {"ffn.gate_up": 64, "shared_gate_up": 32}
ADAMW = ("embedding", "head", "gain", "query", "conv", "a_log", "dt_bias")


def newton_schulz(x):
    if x.shape[0] > x.shape[1]:
        return newton_schulz(x.T).T
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x


@pytest.mark.parametrize("nesterov", [True, False])
def test_steps_follow_the_formulas_on_the_accumulated_gradient_of_whole_blocks(nesterov):
    trainer = tiny_trainer("model.layers=3", "optim.clip_norm=0.5", f"optim.nesterov={nesterov}")
    weights, lr = copies(trainer.engine.masters), 1 / 64
    momenta = {name: torch.zeros_like(w) for name, w in weights.items() if not name.endswith(ADAMW)}
    groups = [
        {"params": [w], "weight_decay": 0 if name.endswith(("a_log", "dt_bias")) else 0.1}
        for name, w in weights.items()
        if name not in momenta
    ]
    adamw = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95))
    for _ in range(3):
        outcome = trainer.step(packed(ROWS, 32, most_rows=1), lr)
        grads = {name: grad / 65 for name, grad in trainer.engine.grads.items()}
        norm = torch.cat([grad.flatten() for grad in grads.values()]).norm()
        assert outcome.grad_norm == pytest.approx(norm.item()) and norm > 0.5
        for name, w in weights.items():
            w.grad = grads[name] * 0.5 / (norm + 1e-6)
        adamw.step()
        for name, momentum in momenta.items():
            w = weights[name]
            rows = next((rows for ending, rows in BLOCK_ROWS.items() if name.endswith(ending)), len(w))
            momentum.mul_(0.95).add_(w.grad)
            blocks = (w.grad + 0.95 * momentum if nesterov else momentum).view(-1, rows, w.shape[-1])
            update = torch.stack([newton_schulz(block) for block in blocks]).view_as(w)
            w -= lr * (0.2 * math.sqrt(max(rows, w.shape[-1])) * update + 0.1 * w)
        assert_close(trainer.engine.masters, weights, 1e-9)


def test_the_model_computes_with_the_updated_masters():
    trainer = tiny_trainer("model.layers=2", "optim.clip_logit=1", dtype=torch.bfloat16)
    trainer.step(packed(ROWS, 32), 0.1)
    for name, parameter in trainer.parts[0].named_parameters():
        assert torch.equal(parameter, trainer.engine.masters[name].to(parameter.dtype)), name


def test_each_parameter_is_in_one_listed_group():
    trainer = tiny_trainer()
    listed = [name for bucket in trainer.engine.buckets for name in bucket.shapes]
    assert sorted(listed) == sorted(name for name, _ in trainer.parts[0].named_parameters())


@pytest.mark.parametrize("shape", [(64, 64), (16, 256), (256, 16)])
def test_orthogonalisation_in_bf16_is_as_close_as_the_plain_iteration(shape):
    blocks = torch.randn(8, *shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    blocks[0] = 0
    exact, plain = (torch.stack([newton_schulz(block) for block in x]) for x in (blocks.double(), blocks))
    orthogonalise_(blocks)
    assert not blocks[0].any()
    assert (blocks - exact).norm() < 1.25 * (plain - exact).norm()


def test_splitting_into_micro_batches_changes_nothing():
    whole, split = tiny_trainer(), tiny_trainer()
    for _ in range(2):
        whole.step(packed(ROWS, 32), 0.01)
        split.step(packed(ROWS, 32, most_rows=2), 0.01)
    assert_close(split.state(), whole.state(), 1e-9)


def test_a_non_finite_step_changes_nothing():
    trainer = tiny_trainer("model.layers=3")
    trainer.step(packed(ROWS, 32), 0.01)
    trainer.engine.masters["embedding"][ROWS[0][0][0]] = math.inf
    before = copies(trainer.state())
    assert not trainer.step(packed(ROWS, 32), 0.01).finite
    assert all(torch.equal(x, before[name]) for name, x in trainer.state().items())


def test_qk_clip_shrinks_the_logits_of_heads_over_the_threshold_alone(monkeypatch):
    logits, attention = [], head_groups.attention

    def spy(q, k, v, ranges, shared_key):
        keys = torch.cat([k, shared_key[:, None].expand(-1, 4, -1)], -1)
        logits.append(torch.einsum("qhd,khd->hqk", q, keys).detach().tril() / 24**0.5)
        return attention(q, k, v, ranges, shared_key)

    monkeypatch.setattr(head_groups, "attention", spy)
    trainer = tiny_trainer("model.layers=1", "optim.clip_logit=20")
    trainer.engine.masters["layers.0.mixer.q_up"][:48] *= 100
    micros = packed(ROWS[1:2], 31)
    trainer.step(micros, lr=0)
    peak = trainer.mlas["layers.0.mixer"].peak_logit.clone()
    trainer.gradients(micros)
    before, after = logits
    assert (before.amax((1, 2)) <= peak).all() and (peak <= before.amax((1, 2)) + math.log(31)).all()
    assert (peak[:2] > 20).all() and (peak[2:] < 20).all()
    torch.testing.assert_close(after[:2], before[:2] * 20 / peak[:2, None, None])
    assert torch.equal(after[2:], before[2:])


def test_schedules():
    cosine, wsd = OptimConfig(lr=0.2), OptimConfig(lr=0.2, schedule="wsd")
    assert [learning_rate(cosine, p) for p in (0.005, 0.01, 0.505, 1)] == pytest.approx([0.1, 0.2, 0.11, 0.02])
    assert [learning_rate(wsd, p) for p in (0.005, 0.5, 0.8, 0.9, 1)] == pytest.approx([0.1, 0.2, 0.2, 0.11, 0.02])
    assert learning_rate(OptimConfig(lr=0.2, schedule="wsd", warmup=0, cooldown=0), 1) == 0.2
