"""Which block an attention program takes, how far it walks, and which logits it hides on the way."""

import math

import triton
import triton.language as tl

LN2 = tl.constexpr(math.log(2))  # the kernels' logits are in this unit, to suit `exp2`
FLOOR = tl.constexpr(-1e30)  # stands in for a largest logit of -inf, which would give NaN when subtracted


@triton.jit
def plan(
    first: tl.tensor,
    last: tl.tensor,
    tokens: tl.tensor,
    together: tl.tensor,
    BLOCK: tl.constexpr,
    FROM_END: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tensor, tl.tuple]:
    """This program's block (head, top token, which rows exist), its walk's start and end, and the bounds for `hide`.

    A few heads run `together`, so that what they walk over stays in the L2 cache. Their blocks start in the order that
    puts a causal document's longest walks first, which leaves short ones for the end of the launch.
    """
    count, program = tl.cdiv(tokens, BLOCK), tl.program_id(0)
    head, index = program // (together * count) * together + program % together, program // together % count
    top = (count - 1 - index if FROM_END else index) * BLOCK
    bottom = tl.minimum(top + BLOCK, tokens) - 1
    rows = top + tl.arange(0, BLOCK)
    nearest = tl.minimum(rows, bottom)[:, None]
    bounds = tl.load(first + nearest), tl.load(last + nearest), tl.load(first + bottom), tl.load(last + top)
    return (head, top, rows < tokens), tl.load(first + top), tl.load(last + bottom), bounds


@triton.jit
def hide(dots: tl.tensor, at: tl.tensor, bounds: tl.tuple) -> tl.tensor:
    """Set a step's dot products to -inf outside each row's range. Most steps lie inside them all, and skip this."""
    first, last, latest_first, earliest_last = bounds
    if (at < latest_first) | (at + dots.shape[1] > earliest_last):
        columns = tl.arange(0, dots.shape[1])[None, :]
        dots = tl.where((columns >= first - at) & (columns < last - at), dots, -float("inf"))
    return dots
