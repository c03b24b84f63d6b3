"""Decides which rank computes each token-expert pair. This is the reference, and the CPU path.

Shapes: R ranks, S tokens a rank, K experts a token, E experts, H = E / R experts at home on a rank.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Gather = Callable[[Tensor], Tensor]  # stacks every rank's tensor


class Plan(NamedTuple):
    """A rank has 2H seats: its own experts, then slots for those that it borrows, each in the order of their ids."""

    shares: Tensor  # [E, R] int32: how many of an expert's pairs a rank computes; the same table on all ranks
    seats: Tensor  # [S, K] int32: where this rank's pairs are computed, as rank * 2H + seat
    tokens: Tensor  # [R, S] bool: the ranks that each of this rank's tokens goes to
    loans: Tensor  # [R, H] bool: the ranks that borrow each of this rank's experts


def seats_on(rank: int, seats: Tensor, held: int) -> Tensor:
    """The seats as that rank counts them, and -1 for those of other ranks."""
    own = seats - rank * 2 * held
    return own.where((own >= 0) & (own < 2 * held), -1)


def plan(
    chosen: Tensor,  # [S, K] int32
    experts: int,
    rank: int,
    gather: Gather,
    balanced: bool,
) -> Plan:
    counts = gather(chosen.flatten().bincount(minlength=experts).int())
    ranks, held = len(counts), experts // len(counts)
    home = torch.eye(ranks, dtype=torch.bool).repeat_interleave(held, 0)
    shares = counts.sum(0)[:, None] * home
    for expert, borrower, pairs in moves(counts.sum(0).view(ranks, held).tolist()) if balanced else ():
        shares[expert, expert // held] -= pairs
        shares[expert, borrower] += pairs

    # An expert's pairs queue up by source rank and then by position, and the ranks serve the queue in turn.
    queue, order = chosen.flatten().long().sort(stable=True)
    number = counts[:rank].sum(0)[queue] + torch.arange(len(queue)) - torch.searchsorted(queue, queue)
    server = (shares.cumsum(1)[queue] <= number[:, None]).sum(1)
    destination = torch.empty_like(server).scatter_(0, order, server).view_as(chosen)

    lent = (shares > 0) & ~home
    seat = torch.where(home, torch.arange(experts)[:, None] % held, held + lent.cumsum(0) - 1)
    seats = destination * 2 * held + seat[chosen, destination]
    tokens = torch.zeros(ranks, len(chosen), dtype=torch.bool).scatter_(0, destination.T, True)
    return Plan(shares.int(), seats.int(), tokens, lent.split(held)[rank].T.contiguous())


def moves(totals: list[list[int]]) -> list[tuple[int, int, int]]:
    """The (expert, borrower, pairs) that even out the ranks, given the pairs [R, H] of each rank's experts.

    The emptiest rank is filled at once by the fullest, which may then be short itself. So a rank borrows from one donor
    only, and H slots are enough. Ties go to the lowest index.
    """
    ranks, mean = len(totals), sum(map(sum, totals)) // len(totals)
    surplus = [sum(own) - mean for own in totals]
    quotas = [[0] * ranks for _ in totals]
    while max(surplus) > 0:
        donor, borrower = surplus.index(max(surplus)), surplus.index(min(surplus))
        quotas[donor][borrower] = -surplus[borrower]
        surplus[donor], surplus[borrower] = surplus[donor] + surplus[borrower], 0

    # The largest quota takes from the largest expert, so that few experts are lent.
    found = []
    for donor, (owed, left) in enumerate(zip(quotas, map(list, totals), strict=True)):
        while pairs := min(max(owed), max(left)):
            borrower, expert = owed.index(max(owed)), left.index(max(left))
            owed[borrower] -= pairs
            left[expert] -= pairs
            found.append((donor * len(left) + expert, borrower, pairs))
    return found
