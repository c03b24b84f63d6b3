"""The passes over memory before and after Muon's orthogonalisation."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.muon import reference

advance = with_kernel(reference.advance)
descend = with_kernel(reference.descend)
