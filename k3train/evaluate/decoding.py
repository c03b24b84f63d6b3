"""Runs a row a piece at a time on the hybrid cache: KDA's fixed-size state, and MLA's compressed latents."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from k3train.config.generate import CHUNK
from k3train.model.cache import Cache
from k3train.model.head_groups import latent_attention
from k3train.model.mla import Mla
from k3train.model.packing import Packing
from k3train.model.stack import K3
from k3train.model.views import joined
from k3train.ops.matmul import wide_product


class Decoder:
    def __init__(self, model: K3, packing: Packing) -> None:
        """`packing` describes all the tokens that may come."""
        self.model, self.packing, self.seen = model, packing, 0
        self.cache = Cache(self._attend)
        self.latents: dict[nn.Module, Tensor] = {}  # [tokens, kv_rank + shared_key_dim]

    @torch.no_grad()
    def read(self, tokens: Tensor, chunk: int = CHUNK) -> Iterator[Tensor]:
        """What the head reads [at most chunk, hidden] at each of these next tokens, a chunk at a time."""
        for piece in tokens.split(chunk):
            residuals = self.model.residuals(piece, self.packing.piece(self.seen, len(piece), self.cache))
            self.seen += len(piece)
            yield self.model.before_head(residuals)[0]

    def logits(self, tokens: Tensor, chunk: int = CHUNK) -> Tensor:
        """Read these tokens. Returns the logits [vocab] of the one after them."""
        for features in self.read(tokens, chunk):
            last = features[-1:]
        return wide_product(last, self.model.head.T)[0]

    def _attend(self, mla: Mla, q: Tensor, kv: Tensor, packing: Packing) -> Tensor:
        config, seen = mla.config, self.seen + len(q)
        if mla not in self.latents:
            self.latents[mla] = kv.new_empty(len(self.packing.first), kv.shape[1])
        q, *new = mla.normed(q, kv)
        latents = self.latents[mla][:seen]
        latents[self.seen :] = torch.cat(new, 1)
        if len(q) == 1:
            return _absorbed(mla, q, latents, packing.key_ranges.first)
        # For many queries it is cheaper to expand the keys, a few heads at a time.
        kv, shared_key = latents.split([config.kv_rank, config.shared_key_dim], 1)
        groups = -(-seen // len(q))
        return joined(latent_attention(q, kv, shared_key, mla.ups, config.mla_heads, groups, packing.key_ranges)[0], 1)


def _absorbed(mla: Mla, q_latent: Tensor, latents: Tensor, first: Tensor) -> Tensor:
    """One query's attention [1, heads, value_dim] over the latents as they are.

    q . (W c) = (W^T q) . c, so the keys' up-projection moves to the query, and the values' to after their weighted sum.
    """
    config = mla.config
    q_up, k_up, v_up = (up.unflatten(0, (config.mla_heads, -1)) for up in mla.ups)
    own, shared = (q_up @ q_latent[0]).split([config.key_dim, config.shared_key_dim], 1)
    query = torch.cat([(own[:, None] @ k_up)[:, 0], shared], 1)
    logits = wide_product(query, latents.T) * q_up.shape[1] ** -0.5
    logits.masked_fill_(torch.arange(len(latents), device=first.device) < first, -torch.inf)
    mixed = logits.softmax(1).to(latents.dtype) @ latents[:, : config.kv_rank]
    return (v_up @ mixed[..., None]).movedim(2, 0)
