"""Block Attention Residuals in plain torch. T tokens, W channels, N sources."""

from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.ops.norm.reference import inverse_rms, rms_norm
from k3train.ops.precision import widen


def attnres(
    sources: Sequence[Tensor],  # N x [T, W]: the closed blocks, then the running sum
    update: Tensor | None,  # [T, W]: the previous sublayer's output, which first joins the running sum
    query: Sequence[Tensor],  # [W] each: the query and the key norm's gain; or neither, for a single source
    gain: Tensor,  # [W], of the norm after the mix
    eps: float,
) -> tuple[Tensor, tuple[Tensor, ...]]:  # [T, W], N x [T, W]
    """RMS(Mix(sources)), and the sources with the last one updated.

    Go on with the returned sources: the kernel then adds up each one's gradient as it goes, and autograd need not.
    """
    if update is not None:
        sources = (*sources[:-1], sources[-1] + update)
    values = [widen(source) for source in sources]
    if not query:
        return rms_norm(values[0], gain, eps).to(sources[0].dtype), tuple(sources)
    scaled = (query[0] * query[1]).to(values[0].dtype)
    weights = torch.stack([(value @ scaled)[:, None] * inverse_rms(value, eps) for value in values]).softmax(0)
    mixed = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        mixed = mixed.addcmul(weight, value)
    return rms_norm(mixed, gain, eps).to(sources[0].dtype), tuple(sources)
