"""Dense projections."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.linear import reference

linear = with_kernel(reference.linear)
linears = with_kernel(reference.linears)
