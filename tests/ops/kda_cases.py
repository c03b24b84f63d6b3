"""Inputs for the KDA tests."""

from itertools import pairwise

import torch

from k3train.ops.kda import TAPS, KdaWeights
from k3train.ops.precision import wide_dtype
from tests.ops.compare import DEVICE, DTYPE

PER_TOKEN = "qkv", "decay", "beta", "gate"
EXTREME_GATES = {"closed": [8.0], "open": [-8.0], "alternating": [8.0, -8.0]}


def problem(lengths, heads=2, size=32, before=None, row=10**7, dtype=DTYPE, device=DEVICE):
    """Documents of these lengths. With `before`, the first began that many tokens ago and brings a state and a halo."""
    lengths = torch.tensor(lengths, dtype=torch.long)
    first = (lengths.cumsum(0) - lengths).repeat_interleave(lengths).int()
    tokens, width, wide = len(first), heads * size, wide_dtype(dtype)

    def draw(*shape, mean=0.0, scale=1.0, dtype=dtype):
        return torch.randn(shape, device=device).mul_(scale).add_(mean).to(dtype).requires_grad_()

    weights = KdaWeights(
        conv=draw(3 * width, TAPS, scale=0.5, dtype=wide),
        a_log=draw(heads, scale=0.2, dtype=wide),
        dt_bias=draw(width, mean=-4.0, scale=2.0, dtype=wide),
        gain=draw(size, mean=1.0, scale=0.2, dtype=wide),
    )
    inputs = {name: draw(tokens, n) for name, n in zip(PER_TOKEN, (3 * width, width, heads, width), strict=True)}
    inputs |= {"weights": weights, "first": first.where(first > 0, -(before or 0)).to(device), "row": row, "eps": 1e-5}
    if before is not None:
        inputs |= {"state": draw(heads, size, size, scale=0.1, dtype=wide), "halo": draw(TAPS - 1, 3 * width)}
    return inputs


def with_gates(inputs, logits):
    """Centres the decay logits on these values, taken in turn along the tokens."""
    decay = inputs["decay"].data
    decay += torch.tensor(logits, device=decay.device).repeat(len(decay))[: len(decay), None]
    inputs["weights"].dt_bias.data.zero_()
    return inputs


def shard(inputs, start, end):
    """The inputs of these tokens alone, with the rows before them as the halo."""
    halo = torch.nn.functional.pad(inputs["qkv"][max(0, start - TAPS + 1) : start], (0, 0, max(0, TAPS - 1 - start), 0))
    pieces = {name: inputs[name][start:end] for name in PER_TOKEN}
    return inputs | pieces | {"first": inputs["first"][start:end] - start, "halo": halo}


def through_states(kda, edges):
    """`kda` on the shards between these edges, each given the state that the last one left."""

    def run(**inputs):
        outputs, state = [], None
        for start, end in pairwise(edges):
            y, state = kda(**shard(inputs, start, end), state=state)
            outputs.append(y)
        return torch.cat(outputs), state

    return run


def through_scan(kda, edges):
    """`kda` on the same shards, joined by a `StateScan`. Autograd goes through them in reverse order of creation."""

    def run(**inputs):
        passed = {}

        def state_scan(transition, offset, reverse):
            entering = passed.get(reverse, torch.zeros_like(offset))
            passed[reverse] = transition @ entering + offset
            return entering

        results = [kda(**shard(inputs, *ends), state=state_scan) for ends in pairwise(edges)]
        return torch.cat([y for y, _ in results]), results[-1][1]

    return run
