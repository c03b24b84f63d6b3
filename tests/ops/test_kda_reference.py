"""The chunked KDA reference against the recurrence, one token at a time."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from k3train.ops.kda import GATE_FLOOR, TAPS, KdaWeights, reference

H, D, EPS = 2, 6, 1e-5


def recurrence(qkv, decay, beta, gate, weights, first, row, eps, state, halo):
    rows, outputs = torch.cat([halo, qkv]), [gate[:0]]
    for t, start in enumerate(first.tolist()):
        mixed = sum(weights.conv[:, -1 - j] * rows[TAPS - 1 + t - j] for j in range(TAPS) if t - j >= start)
        q, k, v = F.silu(mixed).view(3, H, D, 1)
        q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        g = GATE_FLOOR * torch.sigmoid(weights.a_log.exp()[:, None] * (decay[t] + weights.dt_bias).view(H, D))
        state = g.exp()[..., None] * state * (t > start)
        state = state + beta[t].sigmoid().view(H, 1, 1) * k @ (v - state.mT @ k).mT
        o = (state.mT @ q)[..., 0] * D**-0.5
        normed = o / (o.square().mean(1, keepdim=True) + eps).sqrt() * weights.gain
        outputs.append(normed.view(1, -1) * gate[t].sigmoid())
    return torch.cat(outputs), state


def problem(lengths, before=0, row=10**6, dtype=torch.float64):
    """Documents of these lengths, the first of which began `before` tokens ago."""
    lengths = torch.tensor(lengths, dtype=torch.long)
    first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths).int()
    tokens = len(first)

    def draw(*shape, mean=0.0):
        return (torch.randn(shape) + mean).to(dtype).requires_grad_()

    return {
        "qkv": draw(tokens, 3 * H * D),
        "decay": draw(tokens, H * D),
        "beta": draw(tokens, H),
        "gate": draw(tokens, H * D),
        "weights": KdaWeights(draw(3 * H * D, TAPS), draw(H), draw(H * D, mean=-3.0), draw(D)),
        "first": first.where(first > 0, -before),
        "row": row,
        "eps": EPS,
        "state": draw(H, D, D),
        "halo": draw(TAPS - 1, 3 * H * D),
    }


def results(function, inputs):
    """Both outputs, and every gradient of a fixed function of them."""
    y, state = function(**inputs)
    leaves = [inputs[name] for name in ("qkv", "decay", "beta", "gate", "state", "halo")] + [*inputs["weights"]]
    return y, state, *torch.autograd.grad(y.sin().sum() + state.sin().sum(), leaves, materialize_grads=True)


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=1e-9, atol=1e-9)


@given(lengths=st.lists(st.integers(0, 45), max_size=4), before=st.integers(0, 5))
def test_is_the_recurrence(lengths, before):
    inputs = problem(lengths, before)
    assert_same(results(reference.kda, inputs), results(recurrence, inputs))


@pytest.mark.parametrize(("lengths", "row"), [([32, 10, 22, 7], 32), ([48, 48, 48], 48), ([64, 64], 64)])
def test_rows_only_schedule(lengths, row):
    inputs = problem(lengths, before=9, row=row)
    assert_same(results(reference.kda, inputs), results(recurrence, inputs))


@pytest.mark.parametrize("logits", [[30.0], [-30.0], [30.0, -30.0]], ids=["closed", "open", "alternating"])
def test_extreme_gates_stay_accurate_in_fp32(logits):
    found = []
    for function, dtype in (reference.kda, torch.float32), (recurrence, torch.float64):
        torch.manual_seed(0)
        inputs = problem([70, 26], before=9, dtype=dtype)
        inputs["weights"].a_log.data.zero_()
        inputs["decay"].data += torch.tensor(logits).repeat(96 // len(logits))[:, None]
        found.append(results(function, inputs))
    for actual, expected in zip(*found, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-6
