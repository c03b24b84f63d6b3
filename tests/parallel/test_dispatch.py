"""The dispatcher on several ranks, against all experts in one process."""

import subprocess
import sys
from itertools import count, product
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from k3train.errors import UserError
from k3train.ops.dispatch import forced
from k3train.ops.experts import experts
from k3train.ops.grads import attach_sum
from k3train.ops.precision import wide_dtype
from k3train.parallel.experts import Dispatcher, symmetric
from k3train.parallel.group import Group
from k3train.parallel.mesh import world_group
from tests.ops.compare import GPU, needs_gpu, relative_rms
from tests.ranks import on_ranks

EXPERTS, TOP_K, LAYERS = 12, 3, 2
ROUTINGS = "even", "skewed", "same experts", "one expert"
CPU = torch.device("cpu")


def compute(x, weights, chosen, *matrices, **options):
    assert x.is_cuda or (chosen >= 0).sum() <= options.get("pairs", chosen.numel())
    return experts(x, weights, chosen, *matrices, caps=(4.0, 25.0), **options)


def choose(routing, tokens):
    if routing == "one expert":
        return torch.full((tokens, TOP_K), 7)
    bias = {"even": 0, "skewed": 2, "same experts": 100}[routing] * torch.randn(EXPERTS)
    return (torch.randn(tokens, EXPERTS) + bias).topk(TOP_K).indices


class Problem:
    """A rank's part of two MoE layers. All micro-batches go forward before any goes back, as in a pipeline, and the
    buffers grow in between."""

    def __init__(self, routing, ranks, group, dtype=torch.float64, device=CPU, tokens=(3, 7), latent=16, width=8):
        def part(whole, dtype=dtype):
            return whole.chunk(group.size)[group.rank].to(device, dtype, copy=True)

        def leaf(*shape, scale, dtype=dtype):
            return part(scale * torch.randn(shape), dtype).requires_grad_()

        torch.manual_seed(0)
        shapes, sizes, wide = [(2 * width, latent), (latent, width)], [ranks * t for t in tokens], wide_dtype(dtype)
        self.matrices = [[leaf(EXPERTS, *shape, scale=shape[1] ** -0.5) for shape in shapes] for _ in range(LAYERS)]
        self.x = [leaf(size, latent, scale=1) for size in sizes]
        self.weights = [[leaf(size, TOP_K, scale=0.5, dtype=wide) for _ in range(LAYERS)] for size in sizes]
        self.chosen = [[part(choose(routing, size), torch.int32) for _ in range(LAYERS)] for size in sizes]
        self.seeds = [part(torch.randn(size, latent)) for size in sizes]
        for matrix in self.matrices[0]:  # the other layer has no lasting sum, as under FSDP2
            attach_sum(matrix, torch.ones_like(matrix, dtype=wide))

    def forward(self, dispatcher, batch, compute=compute):
        x = self.x[batch]
        for layer in zip(self.weights[batch], self.chosen[batch], self.matrices, strict=True):
            routed, shared = dispatcher(compute, x, *layer, x.sin)
            x = routed + shared
        return x

    def solve(self, dispatcher, recompute=False):
        """The outputs, one made without gradients, and every gradient."""
        run = (lambda *args: checkpoint(self.forward, *args, use_reentrant=False)) if recompute else self.forward
        outputs = [run(dispatcher, batch) for batch in range(len(self.x))]
        with torch.no_grad():
            evaluated = self.forward(dispatcher, 0)
        for output, seed in zip(outputs, self.seeds, strict=True):
            output.backward(seed)
        leaves = [leaf for some in (self.x, *self.weights, *self.matrices) for leaf in some]
        return [*(output.detach() for output in outputs), evaluated, *(leaf.grad for leaf in leaves)]


def errors(found, routing, **kind):
    """Of each tensor that the ranks found, against one process."""
    expected = Problem(routing, len(found), Group(), **kind).solve(Dispatcher(Group()))
    return [relative_rms(torch.cat(parts), whole.cpu()) for whole, *parts in zip(expected, *found, strict=True)]


def in_files(folder):
    """Stands in for symmetric memory on the CPU: each rank maps all ranks' files, which start full of rubbish."""
    serial = count()

    def share(size, like, group):
        name = f"{folder}/{next(serial)}"
        own = torch.from_file(f"{name} {group.rank}", True, size, dtype=like.dtype)
        own.fill_(torch.nan if like.is_floating_point() else 1)
        dist.barrier()
        maps = [torch.from_file(f"{name} {rank}", True, size, dtype=like.dtype) for rank in range(group.size)]
        addresses = [mapped.data_ptr() for mapped in maps]
        return maps[group.rank], SimpleNamespace(maps=maps, buffer_ptrs=addresses, barrier=lambda **_: dist.barrier())

    return patch.object(symmetric, "share", share)


def solve_on_cpu(cases, transport, folder):
    torch.use_deterministic_algorithms(True)  # fills new buffers with NaN
    with world_group(CPU) as group, in_files(folder):
        return [
            Problem(routing, group.size, group).solve(Dispatcher(group, balanced, transport), recompute)
            for routing, balanced, recompute in cases
        ]


def assert_exact(ranks, cases, *arguments):
    for case, *found in zip(cases, *on_ranks(ranks, solve_on_cpu, cases, *arguments), strict=True):
        assert all(error <= 1e-12 for error in errors(found, case[0])), case


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_collectives_equal_one_process(ranks, tmp_path):
    assert_exact(ranks, list(product(ROUTINGS, (True, False), (False, True))), "collective", tmp_path)


@pytest.mark.skipif(GPU, reason="needs Triton's interpreter")
@pytest.mark.parametrize(
    ("ranks", "case"), [(4, ("skewed", True, False)), (3, ("one expert", True, True)), (2, ("even", False, False))]
)
def test_symmetric_kernels_equal_one_process(ranks, case, tmp_path):
    assert_exact(ranks, [case], "symmetric", tmp_path)


ON_GPU = {"dtype": torch.bfloat16, "device": torch.device("cuda", 0), "tokens": (200, 1000), "latent": 320, "width": 64}
GPU_CASES = list(product(ROUTINGS, (True, False), ("collective", "symmetric")))


def solve_on_gpu():
    found = []
    with world_group(ON_GPU["device"], timeout=60) as group:
        dispatchers = {case[1:]: Dispatcher(group, *case[1:], timeout=60) for case in GPU_CASES}
        for routing, balanced, transport in GPU_CASES:
            problem = Problem(routing, group.size, group, **ON_GPU)
            torch.cuda.set_sync_debug_mode("error" if transport == "symmetric" else "default")
            tensors = problem.solve(dispatchers[balanced, transport])
            torch.cuda.set_sync_debug_mode("default")
            found.append([x.cpu() for x in tensors])
    return found


@needs_gpu
def test_transports_agree_on_a_gpu_and_symmetric_never_waits_for_it():
    for case, *found in zip(GPU_CASES, *on_ranks(4, solve_on_gpu), strict=True):
        print(case, max(found := errors(found, case[0], **ON_GPU)))
        assert all(error <= 0.01 for error in found), case


def solve_with_interpreted_experts():
    with world_group(CPU) as group, forced("kernel"):
        return Problem("one expert", group.size, group, torch.float32).solve(Dispatcher(group))


@pytest.mark.skipif(GPU, reason="needs Triton's interpreter")
def test_kernels_that_sum_in_place_get_the_lent_gradients_too():
    found = on_ranks(2, solve_with_interpreted_experts)
    assert all(error <= 1e-5 for error in errors(found, "one expert", dtype=torch.float32))


def watch_traffic():
    """For each layer: the rows that arrive, how many differ, whether all have a pair here, and the pairs."""
    seen = []

    def watched(x, weights, chosen, *matrices, **options):
        seen.append((len(x), len(x.unique(dim=0)), bool((chosen >= 0).any(1).all()), int((chosen >= 0).sum())))
        return compute(x, weights, chosen, *matrices, **options)

    with world_group(CPU) as group:
        Problem("same experts", group.size, group).forward(Dispatcher(group), 1, watched)
    return seen


def test_ranks_get_equal_work_and_each_token_once():
    for layers in on_ranks(3, watch_traffic):
        assert len(layers) == LAYERS
        for rows, distinct, all_needed, pairs in layers:
            assert (rows, all_needed, pairs) == (distinct, True, 7 * TOP_K)


def watch_memory():
    """Where the experts' arguments lay, and whether a tensor that they saved outlived a recomputed forward."""
    addresses, saved = set(), []

    def watched(x, weights, chosen, *matrices, **options):
        addresses.add(tuple(tensor.data_ptr() for tensor in (x, *options["borrowed"])))
        activation = weights.exp()
        saved.append(StorageWeakRef(activation.untyped_storage()))
        return compute(x, activation, chosen, *matrices, **options)

    with world_group(CPU) as group:
        problem, dispatcher = Problem("one expert", group.size, group), Dispatcher(group)
        output = checkpoint(problem.forward, dispatcher, 1, watched, use_reentrant=False)
        outlived = [not reference.expired() for reference in saved]
        output.sum().backward()
    return len(addresses), outlived


def test_layers_share_one_pool_and_recomputation_drops_their_activations():
    assert on_ranks(2, watch_memory) == [(1, [False] * LAYERS)] * 2


def sum_small_terms():
    """A bf16 expert's gradient is 1 + 1 at home and 256 + 1 where it is borrowed. bf16 has neither 257 nor 259."""

    def scale(x, weights, chosen, gain, borrowed, pairs):
        return x * gain.where(chosen == 0, borrowed[0]) + weights * gain.where(chosen == 0, borrowed[0])

    with world_group(CPU) as group:
        gain = torch.ones(1, 1, dtype=torch.bfloat16, requires_grad=True)
        attach_sum(gain, torch.zeros(1, 1))
        x = torch.full((1, 1), 256.0**group.rank)
        routed, _ = Dispatcher(group)(scale, x, torch.ones(1, 1), torch.zeros(1, 1).int(), [gain], x.sin)
        routed.backward()
    return gain.grad.item()


def test_gradients_go_home_in_fp32():
    assert on_ranks(2, sum_small_terms) == [259, 0]


def test_symmetric_memory_is_refused_on_a_cpu():
    group = Group(size=2)
    with pytest.raises(UserError, match=r"parallel\.transport=collective"):
        Problem("even", 2, group).forward(Dispatcher(group, transport="symmetric"), 0)


def test_one_rank_needs_no_triton():
    script = (
        "import sys; from k3train.parallel.experts import Dispatcher; from k3train.parallel.group import Group;"
        "assert Dispatcher(Group(), transport='symmetric')(max, 1, 2, 3, [4], int) == (4, 0);"
        "assert 'triton' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
