"""Whole causal rows through cuDNN, whose single backward pass beats our two on Hopper."""

import torch
from torch import Tensor

from k3train.ops.attention.reference import KeyRanges, whole_keys
from k3train.ops.attention.tiles import own_and_shared
from k3train.ops.card import card

SHORTEST_ROW = 4096


def is_faster(q: Tensor, v: Tensor, ranges: KeyRanges) -> bool:
    """At the released head sizes, on long rows. It does not promise the same bits each time, as our kernels do."""
    sizes = (q.shape[2], v.shape[2]) == (192, 128) and ranges.row >= SHORTEST_ROW and q.numel() < 2**31
    return sizes and q.is_cuda and card(q.device).hopper and not torch.are_deterministic_algorithms_enabled()


def forward(q: Tensor, k: Tensor, v: Tensor, shared_key: Tensor | None, ranges: KeyRanges) -> tuple[Tensor, Tensor]:
    qkv = (_by_row(x, ranges.row) for x in (q, _joined(k, shared_key), v))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, True, is_causal=True)
    return _by_token(out), lse.transpose(0, 1).flatten(1)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shared_key: Tensor | None,
    ranges: KeyRanges,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    row = ranges.row
    tensors = (_by_row(x, row) for x in (d_out.contiguous(), q, _joined(k, shared_key), v, out))
    lse = lse.view(len(lse), -1, row, 1).transpose(0, 1).contiguous()
    seed = q.new_empty((), dtype=torch.int64)  # of a dropout that is off
    grads = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, lse, seed, seed, None, None, None, row, row, 0.0, True
    )
    d_q, d_keys, d_v = map(_by_token, grads)
    d_k, d_shared = own_and_shared(d_keys, k)
    return d_q, d_k, d_v, d_shared


def _joined(k: Tensor, shared_key: Tensor | None) -> Tensor:
    """Whole keys, which are made again rather than saved. torch copies strided tensors faster in wide elements."""
    return k if shared_key is None else whole_keys(k.view(torch.int64), shared_key.view(torch.int64)).view(k.dtype)


def _by_row(x: Tensor, row: int) -> Tensor:
    """[tokens, H, channels] as [rows, H, row, channels]"""
    return x.unflatten(0, (-1, row)).transpose(1, 2)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(0, 1)
