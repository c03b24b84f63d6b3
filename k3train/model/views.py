"""Cutting and joining tensors with no needless copy, and telling which of them share memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef


def in_pieces(x: Tensor, rows: int) -> Sequence[Tensor]:
    """`split`, but one piece is x itself, whose gradient then needs no copy."""
    return x.split(rows) if len(x) > rows else [x]


def joined(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`cat`, but one piece is not copied."""
    return torch.cat(list(pieces), dim) if len(pieces) > 1 else pieces[0]


def memory_of(x: Tensor) -> StorageWeakRef:
    """Equal for all views of one tensor, on any device, and never for a later tensor at the same address."""
    return StorageWeakRef(x.untyped_storage())
