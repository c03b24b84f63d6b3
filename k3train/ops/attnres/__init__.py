"""Block Attention Residuals, with the RMSNorm that follows every mix."""

from k3train.ops.attnres import reference
from k3train.ops.dispatch import with_kernel

__all__ = ["attnres"]

attnres = with_kernel(reference.attnres)
