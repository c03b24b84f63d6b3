"""How the attention kernels cut their tensors into tiles, and the tile sizes.

Each program keeps one block of tokens of one head, and walks in steps over the tokens on the other side: a block of
queries over its keys, or a block of keys over its queries. Steps come through the copy engine, several ahead. Blocks
come by plain loads, which are all in flight at once, where the copy engine's would each be waited for.

A tile's width is a power of two and 192 is not, so queries and keys come in parts: a head's own channels, and the
shared ones if there are any. Tensors are [tokens, heads, channels].
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.card import card


class Blocks(NamedTuple):
    """A tensor that is read or written by plain loads and stores."""

    pointer: Tensor
    token_stride: int
    head_stride: int
    channels: tl.constexpr
    width: tl.constexpr


type Steps = TensorDescriptor | Blocks  # quoted in kernels, where Triton would take it for a variable


def blocks(x: Tensor) -> Blocks:
    head_stride = x.stride(1) if x.shape[1] > 1 else 0  # the shared key has one head for all
    return Blocks(x, x.stride(0), head_stride, tl.constexpr(x.shape[2]), tl.constexpr(_width(x)))


def parts(own: Tensor, shared: Tensor | None) -> tuple[Blocks, ...]:
    return tuple(blocks(x) for x in (own, shared) if x is not None)


def own_and_shared(x: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """The channels of x that meet a head's own key, and those that meet the shared one."""
    own = k.shape[2]
    return x[..., :own], x[..., own:] if x.shape[2] > own else None


def _width(x: Tensor) -> int:
    return max(16, triton.next_power_of_2(x.shape[2]))


class Tile(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int
    copy_engine: bool = True  # without one, Triton reads a descriptor's tile one element at a time

    def launch(self, kernel: Any, tokens: int, heads: int, *arguments: Any) -> None:
        grid = (triton.cdiv(tokens, self.block) * heads,)
        together = math.gcd(heads, 4)
        kernel[grid](*arguments, tokens, together, self.block, self.step, num_warps=self.warps, num_stages=self.stages)

    def steps(self, x: Tensor | None) -> Steps | None:
        """A tensor to walk over. What lies outside it reads as 0."""
        if x is None:
            return None
        if not self.copy_engine:
            return blocks(x)
        return TensorDescriptor.from_tensor(x.transpose(0, 1), [1, self.step, _width(x)])


class Tiles(NamedTuple):
    forward: Tile
    d_queries: Tile
    d_keys: Tile


HOPPER_WIDE = Tiles(Tile(128, 64, 8, 4), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3))
HOPPER_WHOLE_KEYS = HOPPER_WIDE._replace(forward=Tile(128, 128, 8, 3))  # with no shared part, longer steps fit
HOPPER_NARROW = Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3))
PORTABLE = Tiles(*(Tile(64, step, 4, 2, copy_engine=False) for step in (32, 16, 16)))


def tiles_for(k: Tensor, v: Tensor, shared_key: Tensor | None) -> Tiles:
    channels = sum(_width(x) for x in (k, v, shared_key) if x is not None)
    if not card(k.device).hopper or channels > 320:
        return PORTABLE
    if channels <= 192:
        return HOPPER_NARROW
    return HOPPER_WHOLE_KEYS if shared_key is None else HOPPER_WIDE


@triton.jit
def _address(x: Blocks, block: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    head, token, live = block
    top = x.pointer + tl.multiple_of(tl.cast(token, tl.int64) * x.token_stride + head.to(tl.int64) * x.head_stride, 8)
    rows, columns = tl.multiple_of(tl.arange(0, live.shape[0]) * x.token_stride, 8), tl.arange(0, x.width)[None, :]
    return top + (rows[:, None] + columns), live[:, None] & (columns < x.channels)


@triton.jit
def load_block(x: Blocks, block: tl.tuple) -> tl.tensor:
    pointers, inside = _address(x, block)
    return tl.load(pointers, inside, other=0.0)


@triton.jit
def store_block(x: Blocks, block: tl.tuple, tile: tl.tensor) -> None:
    pointers, inside = _address(x, block)
    tl.store(pointers, tile, inside)


@triton.jit
def store_parts(xs: tl.tuple, block: tl.tuple, tiles: tl.tuple, scale: tl.tensor) -> None:
    for i in tl.static_range(len(xs)):
        store_block(xs[i], block, tiles[i] * scale)


@triton.jit
def _load_step(x: "Steps", step: tl.tuple) -> tl.tensor:
    if isinstance(x, tl.tensor_descriptor):
        head, token, _ = step
        tile = x.load([tl.minimum(head, x.shape[0] - 1), token, 0]).reshape(x.block_shape[1], x.block_shape[2])
    else:
        tile = load_block(x, step)
    return tile


@triton.jit
def load_step(
    own: "Steps", shared: "Steps", other: "Steps", head: tl.tensor, token: tl.tensor, end: tl.tensor, STEP: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """The parts of the keys or queries, and one other tile. Loaded together, they share one wait."""
    step = head, token, token + tl.arange(0, STEP) < end
    tiles = (_load_step(own, step),) if shared is None else (_load_step(own, step), _load_step(shared, step))
    return tiles, _load_step(other, step)


@triton.jit
def dot_parts(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Each token of a with each token of b, over the channels of all parts."""
    dots = tl.dot(a[0], b[0].T)
    return dots if len(a) == 1 else tl.dot(a[1], b[1].T, dots)


@triton.jit
def add_products(sums: tl.tuple, weights: tl.tensor, tiles: tl.tuple) -> tuple[tl.tensor, ...]:
    """sums + weights @ tiles, part by part."""
    own = tl.dot(weights, tiles[0], sums[0])
    return (own,) if len(sums) == 1 else (own, tl.dot(weights, tiles[1], sums[1]))
