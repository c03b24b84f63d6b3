"""Kimi Delta Attention, from the short convolution to the gated output norm."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.kda import reference
from k3train.ops.kda.reference import GATE_FLOOR, TAPS, KdaWeights, StateScan

__all__ = ["GATE_FLOOR", "TAPS", "KdaWeights", "StateScan", "kda"]

kda = with_kernel(reference.kda)
