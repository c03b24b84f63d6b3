"""Tells the layers where the documents of a packed micro-batch begin, and which ranks share it."""

from typing import NamedTuple

import torch
from torch import Tensor

from k3train.model.cache import Cache
from k3train.ops.attention import KeyRanges
from k3train.parallel.context import Context

ALONE = Context()


class Packing(NamedTuple):
    first: Tensor  # [T] int32: the first token of each token's document; negative if that is in an earlier shard
    real: Tensor  # [T] bool: False on padding
    row: int  # a document starts at every multiple of this
    key_ranges: KeyRanges  # of the queries that this rank attends for, among all ranks' keys
    context: Context
    cache: Cache | None = None  # what earlier pieces of these rows left, if they are run in pieces

    @classmethod
    def of(cls, first: Tensor, real: Tensor, row: int, whole_rows: bool, context: Context = ALONE) -> "Packing":
        """This rank's part of a whole micro-batch. `whole_rows` promises that each row is one document."""
        index = torch.arange(len(first), dtype=torch.int32, device=first.device)
        last = torch.where(real, index + 1, first)  # a token attends to its document so far, and padding to nothing
        if context.group.size == 1:
            return cls(first, real, row, KeyRanges(first, last, row if whole_rows else 0), context)
        ranges, shard = KeyRanges(context.queries(first), context.queries(last)), context.shard(first)
        return cls(shard - context.group.rank * len(shard), context.shard(real), len(shard), ranges, context)

    @classmethod
    def of_rows(cls, rows: int, length: int, device: torch.device) -> "Packing":
        index, row = torch.arange(rows * length, dtype=torch.int32, device=device), max(length, 1)
        return cls.of(index - index % row, torch.ones_like(index, dtype=torch.bool), row, whole_rows=True)

    def piece(self, start: int, tokens: int, cache: Cache | None = None) -> "Packing":
        """For these of the tokens alone. The cache stands for those before them; key ranges still count from 0."""
        span = slice(start, start + tokens)
        ranges = KeyRanges(self.key_ranges.first[span], self.key_ranges.last[span])
        row = tokens if start % self.row else self.row
        return Packing(self.first[span] - start, self.real[span], row, ranges, self.context, cache)
