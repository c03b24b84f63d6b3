"""Kimi Delta Attention: the projections around `ops.kda`, whose reference holds the recurrence."""

from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.packing import Packing
from k3train.model.weights import matrix, normal, time_step, vector, zeros
from k3train.ops.kda import TAPS, KdaWeights, kda
from k3train.ops.linear import linear, linears


class Kda(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        hidden, heads, dim = config.hidden, config.kda_heads, config.kda_dim
        self.eps = config.eps
        self.qkv = matrix(3 * heads * dim, hidden, block_rows=dim, heads=heads)
        self.conv = vector(3 * heads * dim, TAPS, init=normal)
        self.beta = matrix(heads, hidden)
        self.decay_down = matrix(dim, hidden)
        self.decay_up = matrix(heads * dim, dim)
        self.dt_bias = vector(heads * dim, init=time_step, decay=False)
        self.a_log = vector(heads, init=zeros, decay=False)
        self.gain = vector(dim)
        self.gate = matrix(heads * dim, hidden)
        self.out = matrix(hidden, heads * dim)

    def forward(self, x: Tensor, packing: Packing) -> Tensor:
        qkv, gate, decay, beta = linears(x, [self.qkv, self.gate, self.decay_down, self.beta], thin=2)
        decay = linear(decay, self.decay_up)
        weights = KdaWeights(self.conv, self.a_log, self.dt_bias, self.gain)
        context, cache = packing.context, packing.cache
        state, halo = (cache and cache.carries.get(self)) or (context.state_scan, context.halo(qkv, TAPS - 1))
        y, state = kda(qkv, decay, beta, gate, weights, packing.first, packing.row, self.eps, state, halo)
        if cache:
            cache.carry(self, state, halo, qkv)
        return linear(y, self.out)
