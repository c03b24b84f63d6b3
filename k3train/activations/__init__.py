"""What becomes of a layer's activations between forward and backward. It is applied to the model from outside.

`recompute` decides which tensors a layer saves, and `shelves` where and in what form they wait.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import nn

from k3train.activations.recompute import recomputed
from k3train.activations.shelves import Shelves
from k3train.config.activations import Policy
from k3train.model.attnres import Residuals
from k3train.model.layer import Layer


@contextmanager
def activation_policy(parts: Sequence[nn.Module], text: str) -> Iterator[None]:
    """While this lasts, every layer anywhere in these modules follows the policy."""
    policy = Policy.parse(text)
    stacks = [[layer for layer in part.modules() if isinstance(layer, Layer)] for part in parts if policy != Policy()]
    shelves = Shelves(policy)
    for stack in stacks:
        for layer in stack:
            forward: Callable[..., Residuals] = layer.forward
            if policy.recompute:
                forward = partial(recomputed, layer, policy.segment)
            if policy.fp8 or policy.offload:
                forward = partial(shelves.run, forward, layer is stack[0])
            vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for stack in stacks:
            for layer in stack:
                del vars(layer)["forward"]
