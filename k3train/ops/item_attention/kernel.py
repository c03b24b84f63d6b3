"""Attention within items on a GPU: our kernels, with cuDNN's backward for the bulk of each large item.

cuDNN's one backward pass beats our two, but it takes a tenth of a second to plan each new size. Given the output and
the log-sum-exp, gradients are sums over pairs of a query and a key. So cuDNN takes a square of a round size, an item's
last queries by its first keys, and what remains is still one range of keys for each query.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from k3train.ops.attention import kernel
from k3train.ops.attention.backward import backward
from k3train.ops.attention.forward import forward
from k3train.ops.attention.reference import KeyRanges
from k3train.ops.card import card
from k3train.ops.item_attention.reference import Items

SMALLEST, ROUND = 4096, 512  # sides of a square

Square = tuple[slice, slice]  # queries and keys


def item_attention(q: Tensor, k: Tensor, v: Tensor, items: Items) -> Tensor:
    suits = q.is_cuda and card(q.device).hopper and q.shape[2] == 128 and len(q) * q.stride(0) < 2**31
    if suits and not torch.are_deterministic_algorithms_enabled() and (squares := squares_of(items)):
        return WithSquares.apply(q, k, v, items.ranges, squares)
    return kernel.attention(q, k, v, items.ranges)[0]


def squares_of(items: Items) -> list[Square]:
    large = [(stop, size) for stop, size in zip(accumulate(items.sizes), items.sizes, strict=True) if size >= SMALLEST]
    return [(slice(stop - size + size % ROUND, stop), slice(stop - size, stop - size % ROUND)) for stop, size in large]


class WithSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, squares: list[Square]) -> Tensor:
        out, lse = forward(q, k, v, None, ranges)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.ranges, ctx.squares = ranges, squares
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, out, lse), d_out, first = ctx.saved_tensors, d_out.contiguous(), ctx.ranges.first.clone()
        for queries, keys in ctx.squares:
            first[queries].fill_(keys.stop)
        with _beside(q.device) as stream:  # the remainder has a few long walks, which leave most of the GPU idle
            with torch.cuda.stream(stream):
                *grads, _ = backward(q, k, v, None, KeyRanges(first, ctx.ranges.last), out, lse, d_out)
            parts = [_square(d_out[i], q[i], k[j], v[j], out[i], lse[:, i]) for i, j in ctx.squares]
        for (i, j), part in zip(ctx.squares, parts, strict=True):
            for grad, rows, more in zip(grads, (i, j, j), part, strict=True):
                grad[rows].add_(more[0].transpose(0, 1))
        return *grads, None, None


def _square(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, each [1, H, side, D]."""
    tensors = (x.transpose(0, 1)[None] for x in (d_out, q, k, v, out))
    seed = q.new_empty((), dtype=torch.int64)  # of a dropout that is off
    return torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, lse.contiguous()[None, :, :, None], seed, seed, None, None, None, len(q), len(k), 0.0, False
    )


@contextmanager
def _beside(device: torch.device) -> Iterator[torch.cuda.Stream | None]:
    """A stream that starts after the work so far, and that the work after this block waits for."""
    if device.type != "cuda":
        yield None
        return
    _stream(device).wait_stream(torch.cuda.current_stream())
    yield _stream(device)
    torch.cuda.current_stream().wait_stream(_stream(device))


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
