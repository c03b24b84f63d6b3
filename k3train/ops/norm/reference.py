"""RMSNorm in plain torch. T tokens, W channels."""

import torch
from torch import Tensor

from k3train.ops.precision import widen


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """[T, W] -> [T, 1]"""
    return torch.rsqrt(torch.linalg.vecdot(x, x)[..., None] / x.shape[-1] + eps)


def rms_norm(
    x: Tensor,  # [T, W]; may be a slice of a wider tensor's columns
    gain: Tensor,  # [W]
    eps: float,
) -> Tensor:  # [T, W]
    wide = widen(x)
    return (wide * inverse_rms(wide, eps) * gain).to(x.dtype)
