"""Records a computation inside an autograd Function, to differentiate it in that Function's backward.

Autograd rounds a gradient to its tensor's dtype, except at a graph's leaves. In a graph of its own, a borrowed bf16
matrix is a leaf, so its gradient can stay in fp32.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks


def wide_leaf(x: Tensor) -> Tensor:
    """x as a leaf whose gradient is fp32 or wider. One that has such a `.grad` stays itself: kernels add into it."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if x.grad is not None and x.grad.dtype == wide:
        return x
    leaf = x.detach().requires_grad_()
    leaf.grad_dtype = wide
    return leaf


class Tape:
    """Holds the leaves as they are, so their memory may be reused, as long as it is refilled before backward.

    It holds no activations. It hands them to the Function to save, where recomputation can drop them.
    """

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self.leaves = leaves
        self.activations: list[Tensor] = []

    def record(self, function: Callable[..., Tensor]) -> tuple[Tensor, list[Tensor]]:
        """`function(*leaves)`, and its activations."""
        held, activations = {leaf.untyped_storage().data_ptr() for leaf in self.leaves}, self.activations

        def pack(x: Tensor) -> Tensor | int:
            if x.untyped_storage().data_ptr() in held:
                return x.detach()
            activations.append(x.detach())
            return len(activations) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, lambda x: activations[x] if isinstance(x, int) else x):
            result = function(*self.leaves)
            self.root = get_gradient_edge(result)
        handed_over = activations.copy()
        activations.clear()
        return result.detach(), handed_over

    def gradients(self, grad: Tensor, activations: Sequence[Tensor]) -> list[Tensor | None]:
        """Of the leaves, contiguous. It is None for a leaf whose `.grad` a kernel has added to."""
        self.activations.extend(activations)
        found = torch.autograd.grad([self.root], self.leaves, [grad], allow_unused=True)
        self.activations.clear()
        return [x if x is None else x.contiguous() for x in found]
