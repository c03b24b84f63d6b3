"""The dtype of whatever must not be rounded to bf16."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """fp32, or fp64 in a run that is fp64 throughout."""
    return torch.promote_types(dtype, torch.float32)


def widen(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))
