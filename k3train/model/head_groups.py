"""MLA's attention from its compressed inputs, a few heads at a time: all keys of a million tokens would take 60 GiB."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from k3train.ops.attention import KeyRanges, attention
from k3train.ops.linear import linear, linears
from k3train.parallel.sharding import even_shares


def latent_attention(
    q_latent: Tensor,  # [Q, q_rank]
    kv_latent: Tensor,  # [K, kv_rank]
    shared_key: Tensor,  # [K, shared_key_dim]
    ups: Sequence[Tensor],  # for q, k and v: [heads * channels, rank]
    heads: int,
    groups: int,
    ranges: KeyRanges,
) -> tuple[Tensor, Tensor]:  # [Q, heads, value_dim], and the log-sum-exp [heads, Q]
    def attend(heads: int, q_up: Tensor, k_up: Tensor, v_up: Tensor) -> tuple[Tensor, Tensor]:
        q, (k, v) = linear(q_latent, q_up), linears(kv_latent, [k_up, v_up])
        with _expanding_again(kv_latent, {k.data_ptr(): k_up, v.data_ptr(): v_up}) if groups > 1 else nullcontext():
            q, k, v = (x.unflatten(-1, (heads, -1)) for x in (q, k, v))
            return attention(q, k, v, ranges, shared_key)

    if groups == 1:
        return attend(heads, *ups)
    shares = even_shares(heads, min(groups, heads))
    parts = (up.split([share * len(up) // heads for share in shares]) for up in ups)
    outputs, log_sum_exps = zip(*map(attend, shares, *parts), strict=True)
    return torch.cat(outputs, 1), torch.cat(log_sum_exps)


@contextmanager
def _expanding_again(latent: Tensor, ups: dict[int, Tensor]) -> Iterator[None]:
    """Instead of saving the tensors at these addresses for backward, expand the latent to them again."""
    # Only the innermost hooks run, so whatever is saved is handed on to those of the activation policy, if any.
    save, restore = torch._C._autograd._top_saved_tensors_default_hooks(False) or (Tensor.detach, lambda x: x)

    def pack(x: Tensor) -> Callable[[], Tensor]:
        up, view = ups.get(x.untyped_storage().data_ptr()), (x.shape, x.stride(), x.storage_offset())
        saved = save(x if up is None else latent)  # noqa: F821
        return lambda: restore(saved) if up is None else linear(restore(saved), up).as_strided(*view)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda make: make()):
        yield
    del latent  # each saved tensor keeps `pack`, which must not keep the latent in turn
