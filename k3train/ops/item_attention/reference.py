"""Attention within items, which is attention over key ranges. T tokens, H heads, D channels."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from k3train.ops.attention.reference import KeyRanges, attention


class Items(NamedTuple):
    ranges: KeyRanges  # each token's is the whole of its item
    sizes: Sequence[int] = ()  # of the items, on the host. The kernel is faster for knowing the large ones


def item_attention(q: Tensor, k: Tensor, v: Tensor, items: Items) -> Tensor:
    """All four tensors are [T, H, D]."""
    return attention(q, k, v, items.ranges)[0]
