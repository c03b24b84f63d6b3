"""What the attention kernels share: tile sizes, tile loads and stores, and the walk over a range.

Each program keeps one block of tokens of one head, and walks in steps over the tokens on the other side: a block
of queries over its keys, or a block of keys over its queries. A step loads all its tiles first,
so that they share one wait. Logits are in units of ln 2, to suit `exp2`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.card import card

LN2 = tl.constexpr(math.log(2))
FLOOR = tl.constexpr(-1e30)  # stands in for a largest logit of -inf, which would give NaN when subtracted


class Tile(NamedTuple):
    block: int
    step: int
    warps: int
    stages: int

    def launch(self, kernel: Any, tokens: int, heads: int, *arguments: Any) -> None:
        grid = (triton.cdiv(tokens, self.block) * heads,)
        kernel[grid](*arguments, tokens, math.gcd(heads, 4), num_warps=self.warps, num_stages=self.stages)


class Tiles(NamedTuple):
    forward: Tile
    d_queries: Tile
    d_keys: Tile


HOPPER_WIDE = Tiles(Tile(128, 64, 8, 4), Tile(128, 64, 8, 3), Tile(128, 64, 8, 3))
HOPPER_NARROW = Tiles(Tile(64, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3))
PORTABLE = Tiles(Tile(64, 32, 4, 2), Tile(64, 32, 4, 1), Tile(32, 32, 4, 1))


def tiles_for(k: Tensor, v: Tensor, shared_key: Tensor | None) -> Tiles:
    channels = sum(_padded(x) for x in (k, v, shared_key) if x is not None)
    if not card(k.device).hopper or channels > 320:
        return PORTABLE
    return HOPPER_WIDE if channels > 192 else HOPPER_NARROW


def _padded(x: Tensor) -> int:
    return max(16, triton.next_power_of_2(x.shape[-1]))


def describe(tokens: int, *tensors: Tensor | None) -> list[TensorDescriptor | None]:
    """Tiles of one head of each [tokens, heads, channels] tensor. What lies outside reads as 0 and is not written."""
    return [
        x if x is None else TensorDescriptor.from_tensor(x.transpose(0, 1), [1, tokens, _padded(x)]) for x in tensors
    ]


def own_and_shared(q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | None]:
    """The channels of q that meet a head's own key, and those that meet the shared one."""
    own = k.shape[-1]
    return q[..., :own], q[..., own:] if q.shape[-1] > own else None


@triton.jit
def parts(own: tl.tensor_descriptor, shared: tl.tensor_descriptor) -> tl.tuple:
    """Queries and keys come in one part or two, since a tile's width is a power of two and 192 is not."""
    return (own,) if shared is None else (own, shared)


@triton.jit
def load(x: tl.tensor_descriptor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    head = tl.minimum(head, x.shape[0] - 1)  # the shared key has one head for all
    return x.load([head, token, 0]).reshape(x.block_shape[1], x.block_shape[2])


@triton.jit
def load_parts(xs: tl.tuple, head: tl.tensor, token: tl.tensor) -> list[tl.tensor]:
    return [load(x, head, token) for x in xs]


@triton.jit
def store(x: tl.tensor_descriptor, head: tl.tensor, token: tl.tensor, tile: tl.tensor) -> None:
    x.store([head, token, 0], tile.to(x.dtype).reshape(1, x.block_shape[1], x.block_shape[2]))


@triton.jit
def store_parts(xs: tl.tuple, head: tl.tensor, token: tl.tensor, tiles: tl.tuple, scale: tl.tensor) -> None:
    for i in tl.static_range(len(xs)):
        store(xs[i], head, token, tiles[i] * scale)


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


@triton.jit
def place(
    tokens: tl.tensor, together: tl.tensor, BLOCK: tl.constexpr, BACKWARDS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's head and first token.

    A few heads run `together`, so that what they walk over stays in the L2 cache. Their blocks start in the order that
    puts a causal document's longest walks first, which leaves short ones for the end of the launch.
    """
    blocks, program = tl.cdiv(tokens, BLOCK), tl.program_id(0)
    block = program // together % blocks
    if BACKWARDS:
        block = blocks - 1 - block
    return program // (together * blocks) * together + program % together, block * BLOCK


@triton.jit
def walk(
    first: tl.tensor, last: tl.tensor, token: tl.tensor, tokens: tl.tensor, BLOCK: tl.constexpr
) -> tuple[Any, ...]:
    """Where a block's walk starts and ends, and the bounds that `hide` needs."""
    final = tl.minimum(token + BLOCK, tokens) - 1
    rows = tl.minimum(token + tl.arange(0, BLOCK), final)[:, None]
    bounds = tl.load(first + rows), tl.load(last + rows), tl.load(first + final), tl.load(last + token)
    return tl.load(first + token), tl.load(last + final), bounds


@triton.jit
def hide(logits: tl.tensor, at: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Set a step's logits to -inf outside each row's range. Most steps lie inside them all, and skip this."""
    first, last, latest_first, earliest_last = bounds
    if (at < latest_first) | (at + logits.shape[1] > earliest_last):
        columns = tl.arange(0, logits.shape[1])[None, :]
        logits = tl.where((columns >= first - at) & (columns < last - at), logits, -float("inf"))
    return logits
