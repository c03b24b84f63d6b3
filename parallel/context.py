"""Context parallelism: each rank holds one contiguous shard of the packed tokens.

KDA needs the three rows before its shard and the state that enters it. MLA needs all keys, and deals its queries out
in zigzag order so that every rank attends to equally many. With one rank, each method changes nothing.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from k3train.parallel.group import Group

RUN = 128  # consecutive queries that stay together: one tile of the attention kernel


class Context(NamedTuple):
    group: Group = Group()

    def padded(self, tokens: int) -> int:
        """The fewest tokens from this many that divide into shards."""
        multiple = 2 * self.group.size * _run(tokens, self.group.size) if self.group.size > 1 else 1
        return -(-tokens // multiple) * multiple

    def shard(self, x: Tensor) -> Tensor:
        return x.tensor_split(self.group.size)[self.group.rank]

    def halo(self, x: Tensor, rows: int) -> Tensor | None:
        """The last rows of the shard before. The first rank gets the last rank's, which no document of its reaches."""
        rank, size = self.group.rank, self.group.size
        if size == 1:
            return None
        sent, received = ([rows * (peer == (rank + step) % size) for peer in range(size)] for step in (1, -1))
        return self.group.exchange(x[-rows:], sent, received)

    @property
    def state_scan(self) -> Callable[[Tensor, Tensor, bool], Tensor] | None:
        return self._scan if self.group.size > 1 else None

    def _scan(self, transition: Tensor, offset: Tensor, reverse: bool) -> Tensor:
        """Each shard maps a state S to transition @ S + offset. Returns what the shards before this one make of zero.

        Backward runs it in reverse on the transposed maps. What is sent does not depend on the length of the row.
        """
        maps = self.group.gather(torch.stack([transition, offset])[None])
        state = torch.zeros_like(offset)
        for transition, offset in maps[self.group.rank + 1 :].flip(0) if reverse else maps[: self.group.rank]:
            state = offset.baddbmm(transition, state)
        return state

    def queries(self, x: Tensor) -> Tensor:
        """Of all tokens' rows, those of the queries that this rank attends for."""
        return x[_zigzag(self.group, len(x), x.device).queries] if self.group.size > 1 else x

    def to_zigzag(self, x: Tensor) -> Tensor:
        """From this rank's shard to its queries."""
        if self.group.size == 1:
            return x
        zigzag = _zigzag(self.group, len(x) * self.group.size, x.device)
        return self.group.exchange(x.index_select(0, zigzag.order), zigzag.sent, zigzag.received)

    def from_zigzag(self, x: Tensor) -> Tensor:
        if self.group.size == 1:
            return x
        zigzag = _zigzag(self.group, len(x) * self.group.size, x.device)
        return self.group.exchange(x, zigzag.received, zigzag.sent).index_select(0, zigzag.inverse)


class Zigzag(NamedTuple):
    queries: Tensor  # the tokens whose queries come here, ascending
    order: Tensor  # this shard's tokens, by the rank that their queries go to
    inverse: Tensor
    sent: list[int]
    received: list[int]


@lru_cache(maxsize=4)
def _zigzag(group: Group, tokens: int, device: torch.device) -> Zigzag:
    """Runs of queries go to ranks 0, 1, ..., n - 1, then n - 1, ..., 1, 0, and so on to the end."""
    turn = torch.arange(tokens) // _run(tokens, group.size) % (2 * group.size)
    owners = torch.minimum(turn, 2 * group.size - 1 - turn).view(group.size, -1)
    order, mine = owners[group.rank].argsort(stable=True), owners == group.rank
    queries, sent = mine.flatten().nonzero()[:, 0], owners[group.rank].bincount(minlength=group.size)
    return Zigzag(queries.to(device), order.to(device), order.argsort().to(device), sent.tolist(), mine.sum(1).tolist())


def _run(tokens: int, ranks: int) -> int:
    """At least 2, so that a shard is longer than its halo."""
    return min(RUN, max(-(-tokens // (2 * ranks)), 2))
