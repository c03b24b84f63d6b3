"""MLA's attention from its compressed inputs, a few heads at a time: all keys of a million tokens would take 60 GiB."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from k3train.model.views import in_pieces, joined, memory_of
from k3train.ops.attention import KeyRanges, attention
from k3train.ops.linear import linear, linears


def latent_attention(
    q_latent: Tensor,  # [Q, q_rank]
    kv_latent: Tensor,  # [K, kv_rank]
    shared_key: Tensor,  # [K, shared_key_dim]
    ups: Sequence[Tensor],  # for q, k and v: [heads * channels, rank]
    heads: int,
    groups: int | None,  # at least this many, if there are heads enough. None also keeps q, k and v for backward
    ranges: KeyRanges,
) -> tuple[Sequence[Tensor], Tensor]:  # each group's [Q, its heads, value_dim], and the log-sum-exp [heads, Q]
    def attend(*own: Tensor) -> tuple[Tensor, Tensor]:
        qkv = linear(q_latent, own[0]), *linears(kv_latent, own[1:])
        with _expanding_again(qkv, [q_latent, kv_latent, kv_latent], own) if groups else nullcontext():
            q, k, v = (x.unflatten(-1, (-1, len(up) // heads)) for x, up in zip(qkv, ups, strict=True))
            return attention(q, k, v, ranges, shared_key)

    together = max(heads // (groups or 1), 1)
    parts = (in_pieces(up, len(up) // heads * together) for up in ups)
    outputs, log_sum_exps = zip(*map(attend, *parts), strict=True)
    return outputs, joined(log_sum_exps)


@contextmanager
def _expanding_again(expanded: Sequence[Tensor], latents: Sequence[Tensor], ups: Sequence[Tensor]) -> Iterator[None]:
    """Instead of saving these tensors for backward, expand their latents to them again."""
    # Only the innermost hooks run, so whatever is saved is handed on to those of the activation policy, if any.
    save, restore = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach, lambda x: x)
    factors = dict(zip(map(memory_of, expanded), zip(latents, ups, strict=True), strict=True))

    def pack(x: Tensor) -> Callable[[], Tensor]:
        (latent, up), view = factors.get(memory_of(x), (x, None)), (x.shape, x.stride(), x.storage_offset())
        saved = save(latent[None])  # the policies round only matrices, and the logits must come out the same again
        return lambda: restore(saved)[0] if up is None else linear(restore(saved)[0], up).as_strided(*view)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        yield
    factors.clear()  # each saved tensor keeps `pack`, which must not keep the latents in turn
