"""The head and its cross-entropy, a few tokens at a time, so that [tokens, vocabulary] never exists whole."""

from typing import Any

import torch
from torch import Tensor

from k3train.ops.dispatch import with_kernel
from k3train.ops.grads import add_gradients
from k3train.ops.loss import reference
from k3train.ops.matmul import add_product
from k3train.ops.precision import wide_dtype

GPU_LOGITS, CPU_LOGITS = 1 << 28, 1 << 21  # held at a time

cross_entropy_ = with_kernel(reference.cross_entropy_)
projection = with_kernel(reference.projection)


def head_loss(x: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """The summed loss of features x [T, hidden] under head [vocab, hidden]. Negative labels are left out."""
    return HeadLoss.apply(x, head, labels, torch.is_grad_enabled())


class HeadLoss(torch.autograd.Function):
    """Forms both gradients in forward, while the logits are at hand. Backward only scales them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, head: Tensor, labels: Tensor, differentiate: bool) -> Tensor:
        wide = wide_dtype(x.dtype)
        losses, factors = x.new_empty(2, len(x), dtype=wide)
        dx, dhead = torch.empty_like(x), torch.zeros_like(head, dtype=wide)
        fitting = max((CPU_LOGITS if x.is_cpu else GPU_LOGITS) // len(head), 1)
        chunk = 1 << (fitting.bit_length() - 1)
        project = (projection if differentiate else reference.projection)(head)  # scores are never from an fp8 head
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            logits = project(x[rows])
            losses[rows], factors[rows] = cross_entropy_(logits, labels[rows])
            if differentiate:
                torch.mm(logits, head, out=dx[rows])
                add_product(dhead, logits.T, _scaled(x[rows], factors[rows]))
        ctx.save_for_backward(dx, factors, dhead)
        ctx.head = head
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, factors, dhead = ctx.saved_tensors
        return (
            _scaled(dx, factors * grad),
            *add_gradients([ctx.head], lambda total: total.addcmul_(dhead, grad)),
            None,
            None,
        )


def _scaled(x: Tensor, factors: Tensor) -> Tensor:
    return torch.mul(x, factors[:, None], out=torch.empty_like(x))
