"""The passes over memory before and after Muon's orthogonalisation, and its symmetric products."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.muon import reference

advance = with_kernel(reference.advance)
gram = with_kernel(reference.gram)
descend = with_kernel(reference.descend)
