"""The head and cross-entropy in plain torch."""

from collections.abc import Callable

from torch import Tensor

from k3train.ops.precision import widen


def projection(head: Tensor) -> Callable[[Tensor], Tensor]:
    """From features to logits."""
    return lambda x: x @ head.T


def cross_entropy_(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and a factor [T], both 0 for a negative label.

    The logits [T, vocab] are overwritten with what, times the factor, is their gradient.
    """
    counted, index = labels[:, None] >= 0, labels[:, None].clamp(min=0).long()
    shifted = widen(logits).sub_(logits.amax(1, keepdim=True))
    target = shifted.gather(1, index)
    total = shifted.exp_().sum(1, keepdim=True)
    logits.copy_(shifted.scatter_add_(1, index, -total))
    return (total.log() - target).where(counted, 0)[:, 0], (counted / total)[:, 0]
