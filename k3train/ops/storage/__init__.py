"""Block-scaled fp8, in which activations can wait for backward."""

import torch

from k3train.ops.dispatch import with_kernel
from k3train.ops.storage import reference
from k3train.ops.storage.reference import LEAST_TILE, TILE

__all__ = ["LEAST_TILE", "TILE", "decode", "encode"]

encode = with_kernel(reference.encode)
decode = with_kernel(reference.decode, torch.bfloat16)
