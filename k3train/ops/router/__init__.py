"""Picks each token's experts, and gathers the statistics from which Quantile Balancing sets the next bias."""

import torch

from k3train.ops.dispatch import with_kernel
from k3train.ops.router import reference
from k3train.ops.router.reference import Tally, histogram_range

__all__ = ["Tally", "histogram_range", "route"]

route = with_kernel(reference.route, dtype=torch.bfloat16)  # a bf16 run's logits are fp32
