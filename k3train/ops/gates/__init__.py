"""The two elementwise gates: SiTU-GLU in every feed-forward layer, and the sigmoid gate on attention's output."""

from k3train.ops.dispatch import with_kernel
from k3train.ops.gates import reference

situ_glu = with_kernel(reference.situ_glu)
sigmoid_gate = with_kernel(reference.sigmoid_gate)
