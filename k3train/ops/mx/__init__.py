"""Rounding to the MX formats, for quantisation-aware training."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.mx import reference
from k3train.ops.mx.reference import FP4, FP8, GROUP, Format

__all__ = ["FP4", "FP8", "GROUP", "Format", "rounded"]

rounded = with_kernel(reference.rounded)
