"""Each op alone, forward plus backward. A part gives a function and its keyword arguments, for our side or the peer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from benchmarks.timing import Figures, Work, kernel_millis, peer
from k3train.model.packing import Packing
from k3train.ops.attention import attention
from k3train.ops.attnres import attnres
from k3train.ops.experts import experts
from k3train.ops.grads import attach_sum
from k3train.ops.kda import KdaWeights, kda
from tests.ops.compare import draw, errors

Call = tuple[Callable[..., Tensor], dict[str, Any]]
CUDA = torch.device("cuda")


def wide(*shape: int, mean: float = 0.0, std: float = 0.0) -> Tensor:
    return (mean + std * torch.randn(shape, device=CUDA)).requires_grad_()


def kda_part(rows: int, length: int, heads: int, dim: int, side: str) -> Call:
    tokens, width = rows * length, heads * dim
    if side == "peer":
        peer().HEAD = dim
        inputs = {name: draw(rows, length, width) for name in ("q", "k", "v", "decay", "gate")}
        return peer().KdaCore(heads).cuda().bfloat16(), inputs | {"beta": draw(rows, length, heads)}
    weights = KdaWeights(wide(3 * width, 4, std=0.3), wide(heads), wide(width, mean=-4), wide(dim, mean=1))
    inputs = {"qkv": draw(tokens, 3 * width), "decay": draw(tokens, width), "beta": draw(tokens, heads)}
    inputs |= {"gate": draw(tokens, width), "weights": weights, "first": Packing.of_rows(rows, length, CUDA).first}
    return lambda **given: kda(**given, row=length, eps=1e-5)[0], inputs


def attention_part(lengths: Sequence[int], heads: int, side: str) -> Call:
    tokens, whole = sum(lengths), len(set(lengths)) == 1
    edges = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=CUDA)
    if side == "peer":
        batch = (len(lengths), lengths[0]) if whole else (tokens,)
        inputs = {name: draw(*batch, heads, dim) for name, dim in (("q", 192), ("k", 192), ("v", 128))}
        return peer().attend if whole else partial(peer().attend_packed, edges=edges), inputs
    first = edges[:-1].repeat_interleave(edges.diff())
    ranges = Packing.of(first, torch.ones_like(first, dtype=torch.bool), max(lengths), whole).key_ranges
    inputs = {name: draw(tokens, heads, dim) for name, dim in (("q", 192), ("k", 128), ("v", 128))}
    return lambda **given: attention(**given, ranges=ranges)[0], inputs | {"shared_key": draw(tokens, 64)}


def experts_part(tokens: int, latent: int, width: int, count: int, top_k: int, skew: float, side: str) -> Call:
    scores = torch.rand(tokens, count, device=CUDA) + skew / torch.arange(1, count + 1, device=CUDA)
    weights, chosen = scores.topk(top_k)
    inputs = {"x": draw(tokens, latent), "weights": weights.requires_grad_()}
    if side == "peer":
        with CUDA:
            module = peer().Experts(replace(peer().SHAPES["k3_1b"], latent=latent, expert_width=width, experts=count))
        module.bfloat16().compile(dynamic=False)
        return module, inputs | {"chosen": chosen}
    inputs |= {"gate_up": draw(count, 2 * width, latent, scale=0.02), "down": draw(count, latent, width, scale=0.02)}
    return partial(experts, chosen=chosen.int(), caps=(4.0, 25.0)), inputs


def attnres_part(tokens: int, width: int, side: str) -> Call:
    inputs = {"sources": [draw(tokens, width) for _ in range(5)]}
    if side == "peer":
        return peer().DepthMix(width).cuda().bfloat16(), inputs
    inputs |= {"query": [wide(width, std=0.02), wide(width, mean=1)], "gain": wide(width, mean=1)}
    return lambda **given: attnres(**given, update=None, eps=1e-5)[0], inputs


@dataclass
class Part:
    build: Callable[[str], Call]
    warming_gib: int = 3
    peer: None = None

    def both_ways(self, side: str) -> Work:
        function, inputs = self.build(side)
        summed = {name: inputs.pop(name) for name in ("gate_up", "down") if name in inputs}
        for weight in summed.values():  # as in training
            attach_sum(weight, torch.zeros_like(weight, dtype=torch.float32))
        grad = torch.randn_like(function(**inputs, **summed))

        def work() -> None:
            for x in tree_leaves(inputs):
                x.grad = None
            function(**inputs, **summed).backward(grad)

        return work

    def warm(self, side: str) -> None:
        self.both_ways(side)()

    def measure(self, side: str, list_kernels: bool) -> Figures:
        figures = {"ms": kernel_millis(self.both_ways(side))}
        if side == "ours":
            function, inputs = self.build(side)
            found = errors(function, function, inputs)  # on fp32 inputs, an op is its reference
            figures |= {"output error": found.pop("output 0"), "worst gradient error": max(found.values())}
        return figures


PACKED = [8192, 5003, 2111, 1078, 3301, 2900, 1207, 511, 273, 6100, 977, 640, 301, 131, 43]
SHORT = [37, 219, 150, 106] * 64

PARTS = {
    "kda 4 x 8K x 12": Part(partial(kda_part, 4, 8192, 12, 128)),
    "kda 1 x 64K x 12": Part(partial(kda_part, 1, 65_536, 12, 128), 6),
    "kda 1 x 8K x 96": Part(partial(kda_part, 1, 8192, 96, 128), 6),
    "attention 4 x 8K x 12": Part(partial(attention_part, [8192] * 4, 12), 2),
    "attention, 15 packed documents": Part(partial(attention_part, PACKED, 12), 2),
    "experts of k3_1b": Part(partial(experts_part, 32_768, 512, 512, 128, 8, 0)),
    "experts of k3_slice": Part(partial(experts_part, 8192, 3584, 3072, 28, 16, 0), 12),
    "attnres, 5 sources": Part(partial(attnres_part, 32_768, 1024), 1),
    "untuned kda 3 x 6K x 20, heads of 64": Part(partial(kda_part, 3, 6144, 20, 64), 2),
    "untuned attention, short documents": Part(partial(attention_part, SHORT, 12), 2),
    "untuned attention 1 x 64K x 4": Part(partial(attention_part, [65_536], 4), 2),
    "untuned experts, 6 of 96, 768 x 384": Part(partial(experts_part, 24_576, 768, 384, 96, 6, 0)),
    "untuned experts, skewed routing": Part(partial(experts_part, 32_768, 512, 512, 128, 8, 3)),
    "untuned attnres, width 2560": Part(partial(attnres_part, 12_288, 2560), 1),
}
