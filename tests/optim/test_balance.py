"""Quantile Balancing."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from k3train.model import moe
from k3train.ops.router import Tally, route
from k3train.optim.balance import balanced_bias
from tests.support import copies, draw_documents, packed, tiny_trainer


def tallied(logits, bias, top_k):
    counts = torch.zeros(len(bias), moe.BINS, dtype=torch.int32), torch.zeros(len(bias), dtype=torch.int32)
    tally = Tally(*counts, torch.ones(len(logits), dtype=torch.bool))
    route(logits, bias, top_k, tally)
    return tally


@given(st.integers(0, 1000), st.sampled_from([(8, 2), (16, 4), (64, 1)]))
def test_the_histogram_finds_the_exact_quantile_to_a_few_bins(seed, shape):
    (experts, top_k), generator = shape, torch.Generator().manual_seed(seed)
    logits = torch.randn(8192, experts, generator=generator) + torch.randn(experts, generator=generator)
    bias = 0.1 * torch.randn(experts, generator=generator)
    rho = (logits.sigmoid() + bias).topk(top_k + 1).values[:, -1:] - logits.sigmoid()
    exact = rho.kthvalue(8192 * top_k // experts, 0).values
    width = (bias.max() - bias.min() + 2) / moe.BINS
    found = balanced_bias(tallied(logits, bias, top_k).histogram, bias, top_k)
    assert (found - (exact - exact.mean())).abs().max() <= 2 * width


def test_a_skewed_router_is_balanced_within_a_few_steps():
    logits = torch.randn(16_384, 16, generator=torch.Generator().manual_seed(0)) + torch.linspace(-1.5, 1.5, 16)
    bias, busiest = torch.zeros(16), []
    for _ in range(8):
        tally = tallied(logits, bias, 4)
        busiest.append(tally.load.max() / 4096)
        bias = balanced_bias(tally.histogram, bias, 4)
    assert busiest[0] > 2.5 and busiest[-1] < 1.05


def test_the_bias_is_set_once_a_step_from_real_training_tokens():
    trainer, rows = (
        tiny_trainer("model.layers=2", dtype=torch.bfloat16),
        [draw_documents(20), draw_documents(7, seed=1)],
    )
    layer, micros = trainer.moes["layers.1.ffn"], packed(rows, 32, most_rows=1)
    for _ in range(2):
        before = layer.bias.clone()
        trainer.gradients(micros)
        assert torch.equal(layer.bias, before)
        trainer.step(micros, 0.01)
        assert layer.histogram.sum(1).tolist() == [27] * 8 and layer.load.sum() == 27 * 2
        assert torch.equal(layer.bias, balanced_bias(layer.histogram, before, 2))
    assert layer.bias.dtype == torch.float32 and layer.bias.any() and not layer.histogram.is_floating_point()
    assert torch.equal(trainer.state()["model.layers.1.ffn.bias"], layer.bias)

    state = copies(trainer.state() | dict(trainer.parts[0].named_buffers()))
    trainer.score(micros)
    after = trainer.state() | dict(trainer.parts[0].named_buffers())
    assert all(torch.equal(x, state[name]) for name, x in after.items())
