"""What becomes of a layer's activations between forward and backward. The model's code knows nothing of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from k3train.model.layer import Layer
from k3train.model.stack import K3


@contextmanager
def activation_policy(parts: Sequence[K3], policy: str) -> Iterator[None]:
    layers = [layer for part in parts for layer in part.layers.values()] if policy == "recompute" else []
    for layer in layers:
        vars(layer)["forward"] = partial(_recomputed, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _recomputed(layer: nn.Module, *arguments: object) -> object:
    return checkpoint(
        Layer.forward,
        layer,
        *arguments,
        use_reentrant=False,
        preserve_rng_state=False,
        context_fn=lambda: (nullcontext(), _uncounted(layer)),
    )


@contextmanager
def _uncounted(layer: nn.Module) -> Iterator[None]:
    """The second pass must not count its tokens again. Nothing else in a layer depends on its mode."""
    layer.eval()
    try:
        yield
    finally:
        layer.train()
