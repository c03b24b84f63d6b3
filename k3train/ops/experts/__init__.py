"""The routed experts of a LatentMoE layer: no capacity limit, and no token dropped."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.experts import reference

experts = with_kernel(reference.experts)
