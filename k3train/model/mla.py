"""Gated multi-head latent attention, with no positional encoding."""

import torch
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.head_groups import latent_attention
from k3train.model.packing import Packing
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
        self.q_up = matrix(heads * query_dim, config.q_rank, block_rows=query_dim)
        self.kv_down = matrix(config.kv_rank + config.shared_key_dim, hidden)
        self.kv_gain = vector(config.kv_rank)
        self.k_up = matrix(heads * config.key_dim, config.kv_rank, block_rows=config.key_dim)
        self.v_up = matrix(heads * config.value_dim, config.kv_rank, block_rows=config.value_dim)
        self.gate = matrix(heads * config.value_dim, hidden)
        self.out = matrix(hidden, heads * config.value_dim)
        # For QK-Clip: each head's largest log-sum-exp of this step, which is at most ln T above its largest logit.
        self.peak_logit: Tensor = nn.Buffer(torch.empty(heads, device="meta"), persistent=False)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        config, context = self.config, packing.context
        gate, q, kv = linears(x, [self.gate, self.q_down, self.kv_down], thin=2)
        q = context.to_zigzag(rms_norm(q, self.q_gain, EPS))
        kv, shared_key = context.group.gather(kv).split([config.kv_rank, config.shared_key_dim], -1)
        kv, ups = rms_norm(kv, self.kv_gain, EPS), (self.q_up, self.k_up, self.v_up)
        groups = context.group.size  # so the expanded keys take what those of this rank's tokens would
        mixed, log_sum_exp = latent_attention(q, kv, shared_key, ups, config.mla_heads, groups, packing.key_ranges)
        if self.training and len(x):
            self.peak_logit.clamp_(min=log_sum_exp.amax(1))
        return linear(sigmoid_gate(context.from_zigzag(mixed).flatten(1), gate), self.out)
