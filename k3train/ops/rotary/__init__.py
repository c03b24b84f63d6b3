"""Rotary position embedding."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.rotary import reference

__all__ = ["rotated"]

rotated = with_kernel(reference.rotated)
