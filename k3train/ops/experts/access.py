"""How the experts' products reach memory: blocks of a tensor, and rows gathered by token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.card import card


class Strided(NamedTuple):
    """Stands in for a descriptor on other cards. Before Hopper, Triton reads a descriptor one element at a time."""

    base: Tensor
    inner_shape: tuple[tl.constexpr, ...]  # no block overhangs the first axis, whose size varies
    strides: tuple[tl.constexpr, ...]
    block_shape: tuple[tl.constexpr, ...]


type Blocks = TensorDescriptor | Strided


def in_blocks(x: Tensor, *shape: int) -> Blocks:
    """A view for `load_block` and `store_block`. It reads zeros past the tensor's edges, and drops writes there."""
    if card(x.device).hopper:
        return TensorDescriptor.from_tensor(x, list(shape))
    return Strided(x, *(tuple(map(tl.constexpr, sizes)) for sizes in (x.shape[1:], x.stride(), shape)))


@triton.jit
def load_block(view: "Blocks", corner: tl.tuple) -> tl.tensor:
    if isinstance(view, tl.tensor_descriptor):
        block = view.load(corner)
    else:
        address, inside = _addresses(view, corner)
        block = tl.load(address, inside, 0.0)
    return block


@triton.jit
def store_block(view: "Blocks", corner: tl.tuple, block: tl.tensor) -> None:
    if isinstance(view, tl.tensor_descriptor):
        view.store(corner, block.to(view.dtype))
    else:
        address, inside = _addresses(view, corner)
        tl.store(address, block, inside)


@triton.jit
def _addresses(view: "Strided", corner: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    address = view.base + (tl.arange(0, view.block_shape[0]) + corner[0]).to(tl.int64) * view.strides[0]
    inside = tl.full([1], True, tl.int1)
    for axis in tl.static_range(1, len(corner)):
        index = tl.arange(0, view.block_shape[axis]) + corner[axis]
        address = tl.expand_dims(address, -1) + index * view.strides[axis]
        inside = tl.expand_dims(inside, -1) & (index < view.inner_shape[axis - 1])
    return address, inside


@triton.jit
def gather(x: tl.tensor, token: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """`x[token, start : start + BLOCK]`, with zeros past the width."""
    column = start + tl.arange(0, BLOCK)[None, :]
    address = x + token.to(tl.int64)[:, None] * WIDTH + column
    return tl.load(address, column < WIDTH, 0.0) if WIDTH % BLOCK else tl.load(address)
