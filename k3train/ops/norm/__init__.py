"""RMSNorm."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.norm import reference

__all__ = ["rms_norm"]

rms_norm = with_kernel(reference.rms_norm)
