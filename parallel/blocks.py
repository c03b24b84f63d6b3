"""Takes each block of a sharded, replicated stack of matrices whole to one rank, and its result back to all."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from k3train.parallel.mesh import Spread
from k3train.parallel.sharding import even_shares


class BlockOwners:
    """Replicas divide the blocks between them, and the shards of each replica divide its share again."""

    def __init__(self, holders: Tensor, block: Sequence[int], spread: Spread, device: torch.device) -> None:
        """`holders` names the shard that stores each row of the stack."""
        self.block, self.shards, self.replicas = block, spread.shards, spread.replicas
        shares = even_shares(len(holders) // block[0], self.replicas.size * self.shards.size)
        owned = holders.split([share * block[0] for share in shares])
        stored_here = torch.tensor([(rows == self.shards.rank).sum() for rows in owned]).view(self.replicas.size, -1)
        mine = owned[self.replicas.rank * self.shards.size + self.shards.rank]
        self.by_replica: list[int] = stored_here.sum(1).tolist()
        self.sent: list[int] = stored_here[self.replicas.rank].tolist()
        self.received: list[int] = mine.bincount(minlength=self.shards.size).tolist()
        self.arrival = mine.argsort(stable=True).to(device)  # the place in the blocks of each row, as it arrives

    def apply(self, change_: Callable[[Tensor], None], stored: Tensor) -> Tensor:
        """This rank's flat part of the stack, once `change_` has run on [n, rows, columns] at the owners."""
        rows = stored.view(-1, self.block[1]).split(self.by_replica)[self.replicas.rank]
        if self.shards.size == 1:
            change_(rows.view(-1, *self.block))
        else:
            arrived = self.shards.exchange(rows, self.sent, self.received)
            whole = torch.empty_like(arrived).index_copy_(0, self.arrival, arrived)
            change_(whole.view(-1, *self.block))
            rows = self.shards.exchange(whole[self.arrival], self.received, self.sent)
        return self.replicas.gather(rows, self.by_replica).flatten()
