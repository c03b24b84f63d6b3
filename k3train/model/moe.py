"""The feed-forward networks: a dense SiTU-GLU, and Stable LatentMoE."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.packing import Packing
from k3train.model.weights import matrix, vector
from k3train.ops.experts import EXACT, experts
from k3train.ops.gates import situ_glu
from k3train.ops.linear import linear, linears
from k3train.ops.norm import rms_norm
from k3train.ops.router import Tally, route
from k3train.parallel.experts import Dispatcher
from k3train.parallel.group import Group

BINS = 1000  # of Quantile Balancing's histogram


class Dense(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.caps = config.caps
        self.gate_up = matrix(2 * config.dense_width, config.hidden, block_rows=config.dense_width)
        self.down = matrix(config.hidden, config.dense_width)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        return linear(situ_glu(linear(x, self.gate_up), self.caps), self.down)


class RoutedExperts(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.caps = config.caps
        width = config.expert_width
        self.gate_up = matrix(config.experts, 2 * width, config.routed_width, block_rows=width)
        self.down = matrix(config.experts, config.routed_width, width)
        self.dispatcher = Dispatcher(Group())
        self.rounding = EXACT

    def forward(
        self, latent: Tensor, weights: Tensor, chosen: Tensor, meanwhile: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum over each token's experts, and the result of other work done while tokens travel."""
        compute = partial(experts, caps=self.caps, rounding=self.rounding)
        return self.dispatcher(compute, latent, weights, chosen, (self.gate_up, self.down), meanwhile)


class LatentMoe(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        shared_width = config.shared_experts * config.expert_width
        self.config = config
        self.router = matrix(config.experts, config.hidden)
        self.routed = RoutedExperts(config)
        if config.latent:
            self.latent_down = matrix(config.latent, config.hidden)
            self.latent_gain = vector(config.latent)
            self.latent_up = matrix(config.hidden, config.latent)
        self.shared_gate_up = matrix(2 * shared_width, config.hidden, block_rows=shared_width)
        self.shared_down = matrix(config.hidden, shared_width)
        # Quantile Balancing sets the bias from the counts of each step.
        with torch.device("meta"):
            self.bias: Tensor = nn.Buffer(torch.empty(config.experts))
            self.histogram: Tensor = nn.Buffer(torch.empty(config.experts, BINS, dtype=torch.int32), persistent=False)
            self.load: Tensor = nn.Buffer(torch.empty(config.experts, dtype=torch.int32), persistent=False)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        config = self.config
        if config.latent:
            logits, latent, shared = linears(x, [self.router, self.latent_down, self.shared_gate_up], wide=1)
        else:
            latent, (logits, shared) = x, linears(x, [self.router, self.shared_gate_up], wide=1)
        weights, chosen = self.choose(logits, packing)
        routed, y = self.routed(
            latent, weights, chosen, lambda: linear(situ_glu(shared, config.caps), self.shared_down)
        )
        if not config.latent:
            return y + routed
        return linear(rms_norm(routed, self.latent_gain, config.eps), self.latent_up, add_to=y)

    def choose(self, logits: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        tally = Tally(self.histogram, self.load, packing.real) if self.training else None
        return route(logits, self.bias, self.config.top_k, tally)
