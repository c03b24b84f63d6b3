"""Parameter and FLOP counts, from the config alone."""

from dataclasses import dataclass, replace

from k3train.config.model import ModelConfig
from k3train.data.media.pixels import MERGE, PATCH
from k3train.ops.kda import TAPS


@dataclass(frozen=True)
class Counts:
    parameters: int = 0  # the router's biases included
    active: int = 0  # those that one token uses; looking up its embedding is not counted
    token_flops: int = 0  # forward and backward, for each token
    pair_flops: int = 0  # forward and backward, for each query and key that it attends to

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def flops(self, tokens: float, pairs: float) -> float:
        """The useful work: padding and recomputation do not count."""
        return tokens * self.token_flops + pairs * self.pair_flops


def count(c: ModelConfig) -> Counts:
    """All that is trained. A token of text makes no use of the tower, so that adds to the parameters alone."""
    idle = Counts(parameters=c.vocab * c.hidden + (count_tower(c) + count_projector(c)).parameters)
    return sum((count_layer(c, index) for index in range(c.layers)), idle + count_head(c) + count_mtp(c))


def count_layer(c: ModelConfig, index: int) -> Counts:
    mixer = _kda(c) if c.mixers[index] == "K" else _mla(c)
    ffn = _weights(3 * c.hidden * c.dense_width) if index < c.dense_layers else _moe(c)
    return mixer + ffn + _weights(0, vectors=2 * _depth_mix(c))


def count_head(c: ModelConfig) -> Counts:
    return _weights(c.vocab * c.hidden, vectors=_depth_mix(c))


def count_mtp(c: ModelConfig) -> Counts:
    if not c.mtp:
        return Counts()
    layer, head = count_layer(replace(c, attnres=False, mtp=False), c.layers - 1), count_head(c)
    return _weights(2 * c.hidden**2, vectors=3 * c.hidden) + layer + Counts(token_flops=head.token_flops)


def count_tower(c: ModelConfig) -> Counts:
    """Its tokens are patches."""
    v, width = c.vision, c.vision.heads * c.vision.head_dim
    block = _weights(v.hidden * (4 * width + 2 * v.mlp_width), vectors=2 * v.hidden) + Counts(pair_flops=12 * width)
    ends = _weights(3 * PATCH**2 * v.hidden, vectors=(v.table_rows * v.table_columns + 1) * v.hidden)
    return sum([block] * v.layers, ends) if v.layers else Counts()


def count_projector(c: ModelConfig) -> Counts:
    """Its tokens are the visual ones."""
    cell = MERGE**2 * c.vision.hidden
    return _weights(cell * (cell + c.hidden), vectors=c.hidden) if c.vision.layers else Counts()


def _depth_mix(c: ModelConfig) -> int:
    return (3 if c.attnres else 1) * c.hidden


def _weights(multiplied: int, vectors: int = 0) -> Counts:
    """A weight that multiplies costs a token 2 FLOPs in forward and 4 in backward."""
    return Counts(multiplied + vectors, multiplied + vectors, 6 * multiplied)


def _kda(c: ModelConfig) -> Counts:
    width = c.kda_heads * c.kda_dim
    multiplied = c.hidden * (5 * width + c.kda_dim + c.kda_heads) + width * (c.kda_dim + 3 * TAPS)
    recurrence = Counts(token_flops=6 * 3 * width * c.kda_dim)  # a token reads the state twice and writes it once
    return _weights(multiplied, vectors=width + c.kda_heads + c.kda_dim) + recurrence


def _mla(c: ModelConfig) -> Counts:
    query, key, value = (c.mla_heads * dim for dim in (c.key_dim + c.shared_key_dim, c.key_dim, c.value_dim))
    down = c.hidden * (c.q_rank + c.kv_rank + c.shared_key_dim)
    multiplied = down + c.q_rank * query + c.kv_rank * (key + value) + 2 * c.hidden * value
    return _weights(multiplied, vectors=c.q_rank + c.kv_rank) + Counts(pair_flops=6 * (query + value))


def _moe(c: ModelConfig) -> Counts:
    expert, latent = 3 * c.routed_width * c.expert_width, c.latent or 0
    always = c.hidden * (c.experts + 2 * latent + 3 * c.shared_experts * c.expert_width)
    idle = Counts(parameters=(c.experts - c.top_k) * expert)
    return _weights(always + c.top_k * expert, vectors=latent + c.experts) + idle
