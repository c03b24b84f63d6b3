"""The chunked KDA reference against the recurrence, one token at a time."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from k3train.ops.kda import GATE_FLOOR, TAPS, reference
from tests.ops.kda_cases import EXTREME_GATES, PER_TOKEN, problem, through_scan, through_states, with_gates

H, D = 2, 6
small = partial(problem, heads=H, size=D, dtype=torch.float64, device="cpu")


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


def results(function, inputs):
    """Both outputs, and every gradient of a fixed function of them."""
    y, state = function(**inputs)
    leaves = [inputs[name] for name in (*PER_TOKEN, "state", "halo") if name in inputs] + [*inputs["weights"]]
    return y, state, *torch.autograd.grad(y.sin().sum() + state.sin().sum(), leaves, materialize_grads=True)


def assert_same(actual, expected):
    for a, e in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, e, rtol=1e-9, atol=1e-9)


@given(lengths=st.lists(st.integers(0, 45), max_size=4), before=st.integers(0, 5))
def test_is_the_recurrence(lengths, before):
    inputs = small(lengths, before=before)
    assert_same(results(reference.kda, inputs), results(recurrence, inputs))


@pytest.mark.parametrize(("lengths", "row"), [([32, 10, 22, 7], 32), ([48, 48, 48], 48), ([64, 64], 64)])
def test_rows_only_schedule(lengths, row):
    inputs = small(lengths, before=9, row=row)
    assert_same(results(reference.kda, inputs), results(recurrence, inputs))


@pytest.mark.parametrize("join", [through_states, through_scan])
@given(lengths=st.lists(st.integers(1, 45), min_size=1, max_size=3), cuts=st.lists(st.floats(0, 1), max_size=3))
def test_shards_equal_the_whole(join, lengths, cuts):
    inputs = small(lengths)
    edges = [round(cut * sum(lengths)) for cut in sorted([0, *cuts, 1])]
    assert_same(results(join(reference.kda, edges), inputs), results(reference.kda, inputs))


@pytest.mark.parametrize("logits", [*EXTREME_GATES.values(), [100.0], [-100.0], [100.0, -100.0]], ids=str)
def test_extreme_gates_stay_accurate_in_fp32(logits):
    found = []
    for function, dtype in (reference.kda, torch.float32), (recurrence, torch.float64):
        torch.manual_seed(0)
        found.append(results(function, with_gates(small([70, 26], before=9, dtype=dtype), logits)))
    for actual, expected in zip(*found, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm() + 1e-6
