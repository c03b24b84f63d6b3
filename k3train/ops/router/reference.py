"""Top-k routing and its tally in plain torch.

Shapes: T tokens, E experts, K experts a token, B histogram bins.
"""

from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-20  # keeps the weights finite when every chosen score underflows


class Tally(NamedTuple):
    """Quantile Balancing's statistics. `route` adds to the first two in place."""

    histogram: Tensor  # [E, B] int32: counts of rho, the bias that would put an expert on a token's cutoff
    load: Tensor  # [E] int32: the pairs routed to each expert
    real: Tensor  # [T] bool: padding is routed but not counted


def histogram_range(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The histogram's outer edges. Scores lie in (0, 1), so every rho lies between them."""
    return bias.min() - 1, bias.max() + 1


def route(
    logits: Tensor,  # [T, E] fp32
    bias: Tensor,  # [E] fp32: it picks experts but never weights them
    top_k: int,
    tally: Tally | None = None,
) -> tuple[Tensor, Tensor]:  # weights [T, K] that sum to 1, chosen [T, K] int32
    """Each token's `top_k` experts by biased score, best first. Ties go to the lowest index."""
    scores = logits.sigmoid()
    with torch.no_grad():
        ranked, order = (scores + bias).sort(descending=True, stable=True)
        chosen = order[:, :top_k]
        if tally is not None:
            _count(tally, ranked[:, top_k, None] - scores, chosen, bias)
    picked = scores.gather(1, chosen)
    return picked / (picked.sum(1, keepdim=True) + EPSILON), chosen.int()


def _count(
    tally: Tally,
    rho: Tensor,  # [T, E]
    chosen: Tensor,  # [T, K]
    bias: Tensor,  # [E]
) -> None:
    lo, hi = histogram_range(bias)
    bins = tally.histogram.shape[1]
    index = ((rho - lo) * (bins / (hi - lo))).long().clamp(0, bins - 1)
    counted = tally.real.int()[:, None]
    tally.histogram.scatter_add_(1, index.T, counted.expand_as(index).T)
    tally.load.scatter_add_(0, chosen.flatten(), counted.expand_as(chosen).flatten())
