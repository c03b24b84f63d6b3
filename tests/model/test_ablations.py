"""Each switch that takes a part of K3 away gives the plain thing in its place."""

import pytest
import torch
from torch.nn.functional import embedding, rms_norm, silu

from k3train.model.counts import count
from k3train.model.packing import Packing
from k3train.optim.balance import stepped_biases
from tests.support import draw_documents, packed, tiny_trainer

BASELINE = (
    *("model.pattern=M", "model.attnres=false", "model.latent=null", "model.gate_cap=inf", "model.up_cap=inf"),
    *("optim.balance=sign", "optim.per_head=false"),
)
PACKING = Packing.of_rows(1, 12, torch.device("cpu"))


def swiglu(x, gate_up, down):
    gate, up = (x @ gate_up.T).chunk(2, -1)
    return (silu(gate) * up) @ down.T


def test_plain_residuals_are_a_pre_norm_stack():
    (model,), tokens = tiny_trainer("model.attnres=false").parts, torch.arange(12)
    x = embedding(tokens, model.embedding)
    for layer in model.layers.values():
        for norm, sublayer in (layer.before_mixer, layer.mixer), (layer.before_ffn, layer.ffn):
            x = x + sublayer(rms_norm(x, x.shape[1:], norm.gain, norm.eps), PACKING)
    (found,) = model.residuals(tokens, PACKING).settled()
    torch.testing.assert_close(found, x)


def test_full_width_swiglu_experts_are_a_plain_mixture():
    moe = next(iter(tiny_trainer(*BASELINE).moes.values()))
    x = torch.randn(12, moe.config.hidden, dtype=torch.float64)
    scores, chosen = (x @ moe.router.T).sigmoid().topk(moe.config.top_k)
    outputs = torch.stack([swiglu(x, *expert) for expert in zip(moe.routed.gate_up, moe.routed.down, strict=True)], 1)
    routed = (outputs.take_along_dim(chosen[..., None], 1) * (scores / scores.sum(1, keepdim=True))[..., None]).sum(1)
    torch.testing.assert_close(moe(x, PACKING), routed + swiglu(x, moe.shared_gate_up, moe.shared_down))


def test_the_sign_rule_steps_towards_an_even_load():
    biases = stepped_biases(torch.tensor([[1, 4, 7], [9, 0, 0]], dtype=torch.int32), torch.ones(2, 3), 0.25)
    assert biases.tolist() == [[1.25, 1, 0.75], [0.75, 1.25, 1.25]]


def test_whole_matrix_muon_takes_each_projection_as_one_block():
    trainer = tiny_trainer("optim.per_head=false")
    for name, bucket in trainer.engine.bucket_of.items():
        if bucket.role.block:
            parts = 3 if name.endswith("qkv") else 2 if name.endswith("gate_up") else 1
            assert parts * bucket.role.block[0] == bucket.shapes[name][-2], name


@pytest.mark.parametrize("settings", [*([switch] for switch in BASELINE[:3]), BASELINE], ids=" ".join)
def test_an_ablated_model_is_counted_and_learns(settings):
    trainer, micros = tiny_trainer(*settings), packed([draw_documents(9, 15)], 24)
    stored = sum(tensor.numel() for name, tensor in trainer.state().items() if name.startswith("model."))
    assert count(trainer.recipe.model).parameters == stored
    first, second = (trainer.step(micros, 0.003) for _ in range(2))
    assert second.loss < first.loss
