"""Records a computation inside an autograd Function, to differentiate it in that Function's backward."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks


class Tape:
    """The gradients come back in fp32 or wider, which autograd allows only at a graph's leaves.

    The tape holds no activations. It hands them to the Function to save, where recomputation can drop them.
    """

    def record(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor], wide: Sequence[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """`function(*inputs, *wide)`, and its activations. The arguments must hold the same values in backward."""
        self.leaves = [x.detach().requires_grad_() for x in (*inputs, *wide)]
        for leaf in self.leaves[len(inputs) :]:
            leaf.grad_dtype = torch.promote_types(leaf.dtype, torch.float32)
        arguments = {leaf.untyped_storage().data_ptr() for leaf in self.leaves}
        self.activations = activations = list[Tensor]()

        def pack(x: Tensor) -> Tensor | int:
            if x.untyped_storage().data_ptr() in arguments:
                return x.detach()
            activations.append(x.detach())
            return len(activations) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, lambda x: activations[x] if isinstance(x, int) else x):
            result = function(*self.leaves)
            self.root = get_gradient_edge(result)
        handed_over = activations.copy()
        activations.clear()
        return result.detach(), handed_over

    def gradients(self, grad: Tensor, activations: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self.activations.extend(activations)
        found = torch.autograd.grad([self.root], self.leaves, [grad])
        self.activations.clear()
        return found
