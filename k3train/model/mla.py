"""Gated multi-head latent attention, with no positional encoding."""

import torch
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.head_groups import latent_attention
from k3train.model.packing import Packing
from k3train.model.views import joined
from k3train.model.weights import matrix, vector
from k3train.ops.gates import sigmoid_gate
from k3train.ops.linear import linear, linears
from k3train.ops.norm import rms_norm

EPS = 1e-6  # the release ignores its own rms_norm_eps in these two norms


class Mla(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, heads = config.hidden, config.mla_heads
        query_dim = config.key_dim + config.shared_key_dim
        self.config = config
        self.q_down = matrix(config.q_rank, hidden)
        self.q_gain = vector(config.q_rank)
        self.q_up = matrix(heads * query_dim, config.q_rank, block_rows=query_dim, heads=heads)
        self.kv_down = matrix(config.kv_rank + config.shared_key_dim, hidden)
        self.kv_gain = vector(config.kv_rank)
        self.k_up = matrix(heads * config.key_dim, config.kv_rank, block_rows=config.key_dim, heads=heads)
        self.v_up = matrix(heads * config.value_dim, config.kv_rank, block_rows=config.value_dim, heads=heads)
        self.gate = matrix(heads * config.value_dim, hidden)
        self.out = matrix(hidden, heads * config.value_dim)
        # For QK-Clip: each head's largest log-sum-exp of this step, which is at most ln T above its largest logit.
        self.peak_logit: Tensor = nn.Buffer(torch.empty(heads, device="meta"), persistent=False)

    @property
    def ups(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.q_up, self.k_up, self.v_up

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        gate, q, kv = linears(x, [self.gate, self.q_down, self.kv_down], thin=2)
        mixed = packing.cache.attend(self, q, kv, packing) if packing.cache else joined(self.attend(q, kv, packing), 1)
        return linear(sigmoid_gate(mixed.flatten(1), gate), self.out)

    def normed(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From the down-projections: the query's latent, the latent of keys and values, and the shared key."""
        kv, shared_key = kv.split([self.config.kv_rank, self.config.shared_key_dim], -1)
        return rms_norm(q, self.q_gain, EPS), rms_norm(kv, self.kv_gain, EPS), shared_key

    def attend(self, q: Tensor, kv: Tensor, packing: Packing, groups: int | None = None) -> list[Tensor]:
        """The output [T, heads, value_dim] of each group of heads. This is all that is not done token by token."""
        context, heads = packing.context, self.config.mla_heads
        if context.group.size > 1:  # so the expanded keys take what those of this rank's tokens would
            groups = (groups or 1) * context.group.size
        latents = self.normed(context.to_zigzag(q), context.group.gather(kv))
        outputs, log_sum_exp = latent_attention(*latents, self.ups, heads, groups, packing.key_ranges)
        if self.training and len(q):
            self.peak_logit.clamp_(min=log_sum_exp.amax(1))
        return [context.from_zigzag(output) for output in outputs]
