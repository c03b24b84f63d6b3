"""Attention over per-query key ranges on a GPU. It saves its inputs, its output and the log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from k3train.ops.attention import cudnn
from k3train.ops.attention.backward import backward
from k3train.ops.attention.forward import forward
from k3train.ops.attention.reference import KeyRanges

MAX_CHANNELS = 128


def attention(
    q: Tensor, k: Tensor, v: Tensor, ranges: KeyRanges, shared_key: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    sizes = [x.shape[-1] for x in (k, v, shared_key) if x is not None]
    if any(size % 8 or size > MAX_CHANNELS for size in sizes):
        raise ValueError(f"Key, value and shared key sizes must be multiples of 8 up to {MAX_CHANNELS}, not {sizes}")
    shared_key = None if shared_key is None else _aligned(shared_key[:, None])
    ranges = KeyRanges(ranges.first.contiguous(), ranges.last.contiguous(), ranges.row)
    return _Attention.apply(_aligned(q), _aligned(k), _aligned(v), shared_key, ranges)


def _aligned(x: Tensor) -> Tensor:
    """x, or a copy if the copy engine cannot read it: that wants every head's channels to start on 16 bytes."""
    readable = x.stride(2) == 1 and all(x.stride()) and not any(n % 8 for n in (x.storage_offset(), *x.stride()[:2]))
    return x if readable else x.clone(memory_format=torch.contiguous_format)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor | None, ranges: KeyRanges
    ) -> tuple[Tensor, Tensor]:
        if not (len(q) and len(k)):
            attend, ctx.differentiate = _empty_forward, _empty_backward
        elif cudnn.is_faster(q, v, ranges):
            attend, ctx.differentiate = cudnn.forward, cudnn.backward
        else:
            attend, ctx.differentiate = forward, backward
        out, lse = attend(q, k, v, shared_key, ranges)
        ctx.ranges = ranges
        ctx.save_for_backward(q, k, v, shared_key, out, lse)
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Tensor | None, ...]:
        *inputs, out, lse = ctx.saved_tensors
        *grads, d_shared = ctx.differentiate(*inputs, ctx.ranges, out, lse, _aligned(d_out))
        return *grads, None if d_shared is None else d_shared.sum(1, keepdim=True), None


def _empty_forward(
    q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor | None, ranges: KeyRanges
) -> tuple[Tensor, Tensor]:
    """With no queries or no keys there is nothing for a descriptor to describe."""
    queries, heads, _ = q.shape
    return q.new_zeros(queries, heads, v.shape[2]), q.new_full((heads, queries), -torch.inf, dtype=torch.float32)


def _empty_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None else torch.zeros_like(x) for x in arguments[:4])
