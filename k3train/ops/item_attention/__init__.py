"""Attention in both directions, within each of the images or clips that lie end to end."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.item_attention import reference
from k3train.ops.item_attention.reference import Items

__all__ = ["Items", "item_attention"]

item_attention = with_kernel(reference.item_attention)
