"""The dispatcher on several ranks, against all experts in one process."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from k3train.ops.experts import experts
from k3train.ops.grads import attach_sum
from k3train.parallel.experts import Dispatcher
from k3train.parallel.group import Group
from k3train.parallel.mesh import world_group
from tests.ranks import on_ranks

EXPERTS, TOP_K, LATENT, WIDTH, LAYERS = 12, 3, 16, 8, 2
TOKENS = 5, 11  # on each rank, in two micro-batches: the buffers grow while the first still needs its backward
CPU = torch.device("cpu")


def compute(*tensors, pairs=None):
    assert pairs is None or tensors[2].is_cuda or (tensors[2] >= 0).sum() <= pairs
    return experts(*tensors, caps=(4.0, 25.0))


def choose(routing, tokens):
    if routing == "one expert":
        return torch.full((tokens, TOP_K), 7, dtype=torch.int32)
    bias = {"even": 0, "skewed": 2, "same experts": 100}[routing] * torch.randn(EXPERTS)
    return (torch.randn(tokens, EXPERTS) + bias).topk(TOP_K).indices.int()


class Problem:
    """One rank's part of two MoE layers, through which two micro-batches go forward before either goes back."""

    def __init__(self, routing, ranks, group, dtype=torch.float64, device=CPU):
        def part(whole, dtype=dtype):
            return whole.chunk(group.size)[group.rank].to(device, dtype, copy=True)

        def leaf(*shape, scale, dtype=dtype):
            return part(scale * torch.randn(shape), dtype).requires_grad_()

        torch.manual_seed(0)
        self.wide = wide = torch.promote_types(dtype, torch.float32)
        shapes, sizes = [(2 * WIDTH, LATENT), (LATENT, WIDTH)], [ranks * tokens for tokens in TOKENS]
        self.matrices = [[leaf(EXPERTS, *shape, scale=0.3) for shape in shapes] for _ in range(LAYERS)]
        self.x = [leaf(size, LATENT, scale=1) for size in sizes]
        self.weights = [[leaf(size, TOP_K, scale=0.5, dtype=wide) for _ in range(LAYERS)] for size in sizes]
        self.chosen = [[part(choose(routing, size), torch.int32) for _ in range(LAYERS)] for size in sizes]
        self.seeds = [part(torch.randn(size, LATENT)) for size in sizes]
        for matrix in self.matrices[0]:  # the other layer has no lasting sum, as under FSDP2
            attach_sum(matrix, torch.ones_like(matrix, dtype=wide))

    def forward(self, dispatcher, batch, compute=compute):
        x = self.x[batch]
        for layer in zip(self.weights[batch], self.chosen[batch], self.matrices, strict=True):
            routed, shared = dispatcher(compute, x, *layer, x.sin)
            x = routed + shared
        return x

    def solve(self, dispatcher, recompute=False):
        """The outputs, those without gradients, and every gradient."""
        run = (lambda *args: checkpoint(self.forward, *args, use_reentrant=False)) if recompute else self.forward
        outputs = [run(dispatcher, batch) for batch in range(len(TOKENS))]
        with torch.no_grad():
            evaluated = self.forward(dispatcher, 0)
        for output, seed in zip(outputs, self.seeds, strict=True):
            output.backward(seed)
        leaves = [leaf for some in (self.x, *self.weights, *self.matrices) for leaf in some]
        return [*(output.detach() for output in outputs), evaluated, *(leaf.grad for leaf in leaves)]


def assert_equal_to_one_process(found, routing, limit=1e-12, **kind):
    expected = Problem(routing, len(found), Group(), **kind).solve(Dispatcher(Group()))
    for whole, *parts in zip(expected, *found, strict=True):
        assert (torch.cat(parts) - whole).abs().max() <= limit * whole.abs().max()


CASES = [
    (routing, balanced, recompute)
    for routing in ("even", "skewed", "same experts", "one expert")
    for balanced in (True, False)
    for recompute in (False, True)
]


def solve_cases():
    with world_group(CPU) as group:
        return [
            Problem(routing, group.size, group).solve(Dispatcher(group, balanced), recompute)
            for routing, balanced, recompute in CASES
        ]


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_collectives_equal_one_process(ranks):
    for (routing, *_), *found in zip(CASES, *on_ranks(ranks, solve_cases), strict=True):
        assert_equal_to_one_process(found, routing)
