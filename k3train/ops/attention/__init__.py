"""Softmax attention in which each query has its own range of keys."""

from k3train.ops.attention import reference
from k3train.ops.attention.reference import KeyRanges
from k3train.ops.dispatch import with_kernel

__all__ = ["KeyRanges", "attention"]

attention = with_kernel(reference.attention)
