"""Tells the layers where the documents of a packed micro-batch begin."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from k3train.ops.attention import KeyRanges


@dataclass(frozen=True)
class Packing:
    first: Tensor  # [T] int32: index of the first token of each token's document
    real: Tensor  # [T] bool: False on padding
    row: int  # tokens in a row; no document crosses rows
    whole_rows: bool = False  # each row is one document

    @classmethod
    def of_rows(cls, rows: int, length: int, device: torch.device) -> "Packing":
        index, row = torch.arange(rows * length, dtype=torch.int32, device=device), max(length, 1)
        return cls(index - index % row, torch.ones_like(index, dtype=torch.bool), row, whole_rows=True)

    @cached_property
    def key_ranges(self) -> KeyRanges:
        """A token attends to its document, up to and including itself."""
        last = torch.arange(1, len(self.first) + 1, dtype=torch.int32, device=self.first.device)
        return KeyRanges(self.first, last, self.row if self.whole_rows else 0)
