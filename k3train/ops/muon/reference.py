"""Muon's passes in plain torch. The elementwise ones take flat tensors of one length; `scale` and `lr` are 0-d."""

from torch import Tensor


def advance(direction: Tensor, momentum: Tensor, grad: Tensor, scale: Tensor, beta: float, nesterov: bool) -> None:
    """Add the scaled gradient to the momentum, and write the direction to orthogonalise."""
    momentum.mul_(beta).addcmul_(grad, scale)
    direction.copy_((beta * momentum).addcmul_(grad, scale) if nesterov else momentum)


def gram(x: Tensor, gain: Tensor | float, shift: Tensor | float) -> Tensor:
    """gain * x @ x.mT + shift * I, for blocks [n, rows, columns]. A tensor [n, 1, 1] gives each its own number."""
    product = (x @ x.mT).mul_(gain)
    product.diagonal(dim1=1, dim2=2)[..., None].add_(shift)
    return product


def descend(update: Tensor, master: Tensor, weight: Tensor, lr: Tensor, gain: float, decay: float) -> None:
    """Step the master along the orthogonalised update, and round it into the compute weight."""
    master.addcmul_(master, lr, value=-decay).addcmul_(update, lr, value=-gain)
    weight.copy_(master)
