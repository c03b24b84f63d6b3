"""The routed experts of a LatentMoE layer: no capacity limit, and no token dropped."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.experts import reference
from k3train.ops.experts.reference import EXACT, Rounding

__all__ = ["EXACT", "Rounding", "experts"]

experts = with_kernel(reference.experts)
