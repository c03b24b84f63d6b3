"""Quantile Balancing: the router bias that would have given each expert its share of the last step's tokens."""

import torch
from torch import Tensor

from k3train.ops.router import histogram_range


def balanced_bias(histogram: Tensor, bias: Tensor, top_k: int) -> Tensor:
    """The new bias [E], from the whole step's histogram [E, bins] of the biases that put an expert on a cutoff."""
    experts, bins = histogram.shape
    through = histogram.cumsum(1).to(bias.dtype)
    target = through[:, -1:] * top_k / experts
    index = (through < target).sum(1, keepdim=True)  # the first bin that reaches the target
    inside = histogram.gather(1, index)
    below = through.gather(1, index) - inside
    position = index + (target - below) / inside.clamp(min=1)
    lo, hi = histogram_range(bias)
    quantile = position[:, 0] * (hi - lo) / bins  # measured from lo, which centring would remove anyway
    return quantile - quantile.mean()


balanced_biases = torch.vmap(balanced_bias, in_dims=(0, 0, None))
"""The same for a stack of layers."""


def stepped_biases(loads: Tensor, biases: Tensor, step: float) -> Tensor:
    """The older rule, for [layers, E]: a fixed step, up for an expert below the mean load and down for one above."""
    return biases + step * (loads.sum(1, keepdim=True) - loads.shape[1] * loads.long()).sign().to(biases.dtype)
