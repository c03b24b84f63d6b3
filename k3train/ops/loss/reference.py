"""Cross-entropy in plain torch."""

from torch import Tensor

from k3train.ops.precision import widen


def cross_entropy_(logits: Tensor, labels: Tensor) -> Tensor:
    """Each row's loss [T]. The logits [T, vocab] are overwritten with its gradient. Both are 0 for a negative label."""
    counted, index = labels[:, None] >= 0, labels[:, None].clamp(min=0).long()
    log_probabilities = widen(logits).log_softmax(1)
    losses = -log_probabilities.gather(1, index).where(counted, 0)
    logits.copy_(log_probabilities.exp_().scatter_(1, index, -1, reduce="add").mul_(counted))
    return losses[:, 0]
