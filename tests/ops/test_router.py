import math

import pytest
import torch

from k3train.ops.router import Tally, histogram_range, kernel, reference
from tests.ops.compare import DEVICE, draw, errors, needs_gpu

both_paths = pytest.mark.parametrize("route", [reference.route, kernel.route], ids=["reference", "kernel"])


def empty_tally(real, experts, bins):
    histogram = torch.zeros(experts, bins, dtype=torch.int32, device=real.device)
    return Tally(histogram, histogram.new_zeros(experts), real)


def test_reference_is_the_formula_in_fp64():
    tokens, experts, top_k, bins = 40, 7, 3, 50
    logits, bias = torch.randn(tokens, experts, dtype=torch.float64), 0.2 * torch.randn(experts, dtype=torch.float64)
    tally = empty_tally(torch.rand(tokens) < 0.7, experts, bins)
    weights, chosen = reference.route(logits, bias, top_k, tally)

    expected, b = empty_tally(tally.real, experts, bins), bias.tolist()
    lo, hi = min(b) - 1, max(b) + 1
    for t, row in enumerate(logits.tolist()):
        s = [1 / (1 + math.exp(-logit)) for logit in row]
        *best, next_best = sorted(range(experts), key=lambda j: -s[j] - b[j])[: top_k + 1]
        assert chosen[t].tolist() == best
        assert weights[t].tolist() == pytest.approx([s[j] / sum(s[i] for i in best) for j in best], rel=1e-14)
        for j in range(experts) if tally.real[t] else ():
            expected.histogram[j, math.floor((s[next_best] + b[next_best] - s[j] - lo) / (hi - lo) * bins)] += 1
            expected.load[j] += j in best
    assert histogram_range(bias) == (lo, hi)
    torch.testing.assert_close(tally, expected)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 8, 2), (1, 2, 1), (300, 16, 4), (70, 28, 27), (5, 896, 16), pytest.param(1001, 128, 8, marks=needs_gpu)],
)
def test_kernel_routes_and_counts_as_the_reference_does(tokens, experts, top_k):
    bias, real = 0.1 * torch.randn(experts, device=DEVICE) - 0.7, torch.rand(tokens, device=DEVICE) < 0.8
    ours, theirs = (empty_tally(real, experts, 1000) for _ in range(2))
    for tally in ours, theirs:
        tally.histogram.fill_(3)
        tally.load.fill_(5)
    found = errors(
        lambda wide: kernel.route(wide[:, 8:], bias, top_k, ours),
        lambda wide: reference.route(wide[:, 8:], bias, top_k, theirs),
        {"wide": draw(tokens, 8 + experts, dtype=torch.float32)},
    )
    assert found["output 0"] < 1e-6 and found["output 1"] == 0
    assert top_k == 1 or found["wide"] < 1e-5  # a lone weight is 1, and its gradient is rounding noise
    assert torch.equal(ours.load, theirs.load)
    moved = (ours.histogram - theirs.histogram).cumsum(1).abs().sum()
    assert moved <= tokens * experts / 1000  # fp32 rounding takes about one value in 10,000 across a bin's edge


@both_paths
def test_ties_go_to_the_lowest_index(route):
    logits = torch.tensor([[0.0] * 6, [0, 1, 0, 1, 0, 0], [0, 50, 60, 70, 80, 0]], device=DEVICE)
    assert route(logits, logits.new_zeros(6), 3)[1].tolist() == [[0, 1, 2], [1, 3, 0], [1, 2, 3]]


@both_paths
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_logits_give_distinct_experts_and_counts_in_range(route):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[nan] * 5, [-nan] * 5, [-inf, nan, inf, -nan, 1], [-inf] * 5], device=DEVICE)
    tally = empty_tally(torch.ones(4, dtype=torch.bool, device=DEVICE), 5, 10)
    weights, chosen = route(logits, logits.new_zeros(5), 3, tally)
    assert chosen.tolist() == [[0, 1, 2], [0, 1, 2], [1, 3, 2], [0, 1, 2]]
    assert weights[:3].isnan().all() and not weights[3].any()
    assert tally.histogram.sum(1).tolist() == [4] * 5


@pytest.mark.parametrize(("experts", "top_k"), [(1025, 8), (8, 8), (64, 33), (8, 0)])
def test_kernel_refuses_sizes_past_its_limits(experts, top_k):
    with pytest.raises(ValueError, match=f"not {top_k} of {experts}"):
        kernel.route(torch.zeros(1, experts), torch.zeros(experts), top_k)
