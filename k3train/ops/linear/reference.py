"""Dense projections in plain torch. x is [tokens, in] and a weight [out, in]."""

from collections.abc import Sequence

from torch import Tensor

from k3train.ops.precision import widen


def linear(x: Tensor, weight: Tensor, add_to: Tensor | None = None) -> Tensor:
    """The product, plus `add_to`, which may be overwritten."""
    return x @ weight.T if add_to is None else add_to.addmm(x, weight.T)


def linears(x: Tensor, weights: Sequence[Tensor], wide: int = 0, thin: int = 0) -> tuple[Tensor, ...]:
    """Several products of one input. The first `wide` come out in fp32; the kernel takes the last `thin` as one."""
    return tuple(widen(x) @ widen(weight).T if i < wide else x @ weight.T for i, weight in enumerate(weights))
