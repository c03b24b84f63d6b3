"""Attention over per-query key ranges in plain torch.

Q queries, K keys, H heads; Dk key channels of a head's own, Ds that all heads share, Dv value channels.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from k3train.ops.precision import widen

CHUNK = 128  # queries whose logits exist at one time


class KeyRanges(NamedTuple):
    """Query i sees the keys first[i] <= j < last[i]. Neither bound ever decreases with i."""

    first: Tensor  # [Q] int32
    last: Tensor  # [Q] int32
    row: int = 0  # if not 0, a promise that Q == K and that this is plain causal attention in rows of this length


def attention(
    q: Tensor,  # [Q, H, Dk + Ds]
    k: Tensor,  # [K, H, Dk]
    v: Tensor,  # [K, H, Dv]
    ranges: KeyRanges,
    shared_key: Tensor | None = None,  # [K, Ds]
) -> tuple[Tensor, Tensor]:  # [Q, H, Dv], [H, Q]
    """The output, and the logits' log-sum-exp, which has no gradient. An empty range gives 0 and -inf."""
    if shared_key is not None:
        k = whole_keys(k, shared_key[:, None])
    query_cuts, key_cuts = _independent_parts(ranges)
    qs, ks, vs = _cut(q, query_cuts), _cut(k, key_cuts), _cut(v, key_cuts)
    bounds = torch.stack([ranges.first, ranges.last]).tensor_split(query_cuts, 1)
    parts = zip(qs, ks, vs, bounds, [0, *key_cuts], strict=True)
    outs, lses = zip(*(_attend(q, k, v, *(bound - start)) for q, k, v, bound, start in parts), strict=True)
    return torch.cat([out.transpose(0, 1) for out in outs]).to(q.dtype), torch.cat(lses, 1).detach()


def whole_keys(k: Tensor, shared_key: Tensor) -> Tensor:
    """[K, H, Dk] and [K, 1, Ds] as [K, H, Dk + Ds]"""
    return torch.cat([k, shared_key.expand(-1, k.shape[1], -1)], -1)


def _independent_parts(ranges: KeyRanges) -> tuple[list[int], list[int]]:
    """Where to cut queries and keys so that no range crosses a cut: between documents, as a rule."""
    first, last = ranges.first, ranges.last
    sees = first < last
    cuts = ((first[1:] >= last[:-1]) & (sees[1:] | sees[:-1])).nonzero()[:, 0] + 1
    return cuts.tolist(), first[cuts].tolist()


def _cut(x: Tensor, cuts: list[int]) -> tuple[Tensor, ...]:
    """Parts of shape [H, tokens, channels]. `split` has one backward for all of them, where slices have one each."""
    return widen(x).transpose(0, 1).split([end - start for start, end in pairwise([0, *cuts, len(x)])], 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """One part, heads first."""
    if q.is_cpu and q.numel() and k.numel() and not first.any():
        past = k.shape[1] - q.shape[1]
        causal = last.equal(torch.arange(past + 1, k.shape[1] + 1, dtype=last.dtype))
        if causal and not past:
            return _fused(q, k, v, causal=True)
        if last[0] == k.shape[1]:
            return _fused(q, k, v, causal=False)
        if causal and past > 0 and not torch.is_grad_enabled():
            return _after_past(q, k, v, past)
    chunks = zip(q.split(CHUNK, 1), first.split(CHUNK), last.split(CHUNK), strict=True)
    outs, lses = zip(*(checkpoint(_plain, q, k, v, *bounds, use_reentrant=False) for q, *bounds in chunks), strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 1)


def _plain(q: Tensor, k: Tensor, v: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """The formula itself, over the keys that these queries see."""
    start, end = (int(first[0]), int(last[-1])) if len(first) else (0, 0)
    keys = torch.arange(start, end, device=q.device)
    hidden = (keys < first[:, None]) | (keys >= last[:, None])
    logits = q @ k[:, start:end].mT * q.shape[-1] ** -0.5
    weights = logits.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1).masked_fill(hidden, 0)
    return weights @ v[:, start:end], logits.detach().masked_fill(hidden, -torch.inf).logsumexp(-1)


def _after_past(q: Tensor, k: Tensor, v: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """A chunk of a prompt sees all earlier keys, and its own causally. The two merge by their log-sum-exps."""
    earlier, earlier_lse = _fused(q, k[:, :past], v[:, :past], causal=False)
    own, own_lse = _fused(q, k[:, past:], v[:, past:], causal=True)
    return earlier.lerp(own, (own_lse - earlier_lse).sigmoid()[..., None]), earlier_lse.logaddexp(own_lse)


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    """The same through torch's flash kernel for CPUs, which wants one head size for all three."""
    width = max(q.shape[-1], v.shape[-1])
    padded = (F.pad(x, (0, width - x.shape[-1])) if x.shape[-1] < width else x for x in (q, k, v))
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        *(x[None] for x in padded), is_causal=causal, scale=q.shape[-1] ** -0.5
    )
    return out[0, ..., : v.shape[-1]], lse[0]
