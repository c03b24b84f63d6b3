"""The transport for any backend and any number of nodes: all-to-alls, whose sizes the host reads once a layer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from k3train.parallel.experts.planner import Plan
from k3train.parallel.experts.transport import Arrivals, Transport


class Splits(NamedTuple):
    goes: Tensor  # [ranks, rows] bool
    source: Tensor  # the row behind each copy that is sent, by destination
    sent: list[int]
    received: list[int]


class Collective(Transport[Splits]):
    def gather(self, x: Tensor) -> Tensor:
        return self.group.gather(x[None])

    def routes(self, plan: Plan, most_pairs: int) -> tuple[Splits, Splits, Arrivals]:
        def splits(goes: Tensor, sent: list[int], received: list[int]) -> Splits:
            return Splits(goes, goes.nonzero_static(size=sum(sent))[:, 1], sent, received)

        rank = self.group.rank
        table = self.gather(torch.stack([plan.tokens.sum(1), plan.loans.sum(1), plan.shares.sum(0)])).cpu()
        sent, received = table[rank].tolist(), table[:, :, rank].T.tolist()
        rows = sum(received[0])
        arrivals = Arrivals(rows, sent[2][rank], plan.tokens.new_ones(rows))
        return splits(plan.tokens, sent[0], received[0]), splits(plan.loans, sent[1], received[1]), arrivals

    def spread(self, parcels: Sequence[tuple[Splits, Tensor, Tensor]]) -> Callable[[], None]:
        works: list[Any] = [
            dist.all_to_all_single(
                buffer[: sum(received)], rows.index_select(0, source), received, sent, self.group.handle, async_op=True
            )
            for (_, source, sent, received), rows, buffer in parcels
        ]

        def wait() -> None:
            while works:
                works.pop().wait()

        return wait

    def collect(self, parcels: Sequence[tuple[Splits, Tensor, Tensor | None]]) -> list[Tensor]:
        return [self._collect(*parcel) for parcel in parcels]

    def _collect(self, route: Splits, answers: Tensor, total: Tensor | None) -> Tensor:
        """Both sums go in the order of the ranks, so that they repeat exactly."""
        back = self.group.exchange(answers[: sum(route.received)], route.received, route.sent)
        if total is None:
            copies = route.goes.sum(0)
            return F.embedding_bag(route.source.argsort(stable=True), back, copies.cumsum(0) - copies, mode="sum")
        for rows, terms in zip(route.source.split(route.sent), back.split(route.sent), strict=True):
            if len(rows):
                total.index_add_(0, rows, terms)
        return total
