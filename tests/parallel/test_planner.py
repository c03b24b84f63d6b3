"""The planner's guarantee, for any routing, and its kernel against its reference."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from k3train.parallel.experts import planner, planner_kernel
from tests.ops.compare import DEVICE, needs_gpu


def draw_routing(ranks, held, tokens, top_k, skew, seed):
    """[R, S, K] choices, and the number of experts. Infinite skew sends every pair to one expert."""
    generator = torch.Generator().manual_seed(seed)
    liking = torch.randn(ranks * held, generator=generator)
    odds = (liking == liking.max()).double() if skew == torch.inf else (skew * liking.double()).softmax(0)
    chosen = odds.multinomial(ranks * tokens * top_k + 1, True, generator=generator)[1:]
    return chosen.view(ranks, tokens, top_k).int(), ranks * held


def routings(ranks, held, tokens):
    sizes = st.integers(2, ranks), st.integers(1, held), st.integers(0, tokens), st.integers(1, 16)
    return st.tuples(*sizes, st.sampled_from([0, 0.3, 1, 3, 10, torch.inf]), st.integers(0, 2**31))


def plans(chosen, experts, balanced=True, ranks=None, plan=planner.plan):
    counts = torch.stack([own.flatten().bincount(minlength=experts) for own in chosen]).int()

    def plan_of(rank):
        def gather(own):
            assert torch.equal(own, counts[rank])
            return counts

        return plan(chosen[rank], experts, rank, gather, balanced)

    return [plan_of(rank) for rank in ranks or range(len(chosen))]


def test_worked_example():
    totals = torch.tensor([10, 6, 9, 3, 2, 0, 1, 1])
    assert planner.moves(totals.view(4, 2).tolist()) == [(0, 2, 6), (1, 1, 2), (2, 3, 6)]
    found = plans(torch.arange(8).repeat_interleave(totals).view(4, 4, 2).int(), 8)
    assert found[0].shares.T.tolist() == [
        [4, 4, 0, 0, 0, 0, 0, 0],
        [0, 2, 3, 3, 0, 0, 0, 0],
        [6, 0, 0, 0, 2, 0, 0, 0],
        [0, 0, 6, 0, 0, 0, 1, 1],
    ]
    assert found[0].seats.tolist() == [[0, 0], [0, 0], [10, 10], [10, 10]]  # then rank 2's first slot


@given(routings(ranks=64, held=14, tokens=40), st.booleans())
@example((64, 14, 40, 16, torch.inf, 0), True)
@example((64, 14, 40, 16, 1, 0), True)
@example((64, 14, 40, 16, 0, 0), True)
def test_every_pair_sits_with_its_expert_and_ranks_are_even(routing, balanced):
    chosen, experts = draw_routing(*routing)
    ranks, held, tokens, top_k = routing[:4]
    shares, seats, goes, loans = map(torch.stack, zip(*plans(chosen, experts, balanced), strict=True))
    assert (shares == shares[0]).all()

    # Seat the experts as the transports deliver them: a rank's own, then those lent to it.
    seated = torch.full((ranks, 2 * held), -1)
    for rank in range(ranks):
        borrowed = loans[:, rank].flatten().nonzero()[:, 0]
        assert len(set((borrowed // held).tolist()) - {rank}) == min(1, len(borrowed)), "one donor, so H slots"
        seated[rank, : held + len(borrowed)] = torch.cat([rank * held + torch.arange(held), borrowed])
    assert torch.equal(seated.flatten()[seats], chosen.long())
    assert (seats // held % 2 * seats).unique().count_nonzero() == loans.sum(), "every loan is used"

    servers = seats // (2 * held)
    assert torch.equal(
        (chosen * ranks + servers).flatten().bincount(minlength=experts * ranks), shares[0].flatten().long()
    )
    assert torch.equal(goes, (servers[:, None] == torch.arange(ranks)[:, None, None]).any(-1))
    if balanced:
        assert (shares[0].sum(0) == tokens * top_k).all()
    else:
        assert torch.equal(servers, chosen // held)


def test_an_idle_rank_needs_nearly_all_its_slots():
    chosen = torch.arange(14, 896).repeat(64).view(64, 63, 14).int()
    assert (plans(chosen, 896, ranks=[0])[0].shares[14:, 0] > 0).sum() == 14


def assert_kernel_matches(routing, balanced):
    chosen, experts = draw_routing(*routing)
    ranks = [routing[-1] % len(chosen)]
    [expected] = plans(chosen, experts, balanced, ranks)
    [found] = plans(chosen.to(DEVICE), experts, balanced, ranks, planner_kernel.plan)
    for name, table in expected._asdict().items():
        assert torch.equal(getattr(found, name).cpu(), table), name


@settings(max_examples=12)
@given(routings(ranks=7, held=5, tokens=70), st.booleans())
@example((4, 3, 6, 2, 0, 1), True)  # ties
@example((5, 3, 70, 11, 1, 3), True)
@example((6, 2, 70, 9, torch.inf, 5), True)
def test_kernel_matches_reference(routing, balanced):
    assert_kernel_matches(routing, balanced)


@needs_gpu
@pytest.mark.parametrize("skew", [0, 1, 3, torch.inf])
@pytest.mark.parametrize(("ranks", "held"), [(64, 14), (16, 56), (2, 448)])
def test_kernel_matches_reference_at_full_size(ranks, held, skew):
    assert_kernel_matches((ranks, held, 8192, 16, skew, 41), balanced=True)
