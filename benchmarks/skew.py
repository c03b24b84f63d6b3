"""Replays each expert rank's work alone on one GPU as the router grows skewed, balanced beside plain.

python -m benchmarks.skew               the released model's layer on 16 ranks, and the planner on 64
python -m benchmarks.skew --ranks 64

Skew is the busiest expert's pairs over the mean, less 1. Times are the experts' forward and backward, with no traffic.
Each figure is that of the rank where it is largest.
"""

import argparse
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import pairwise

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from benchmarks.timing import Figures, Work, kernel_millis, millis
from k3train.ops.experts import experts
from k3train.ops.grads import attach_sum
from k3train.parallel.experts.dispatcher import plan_on
from k3train.parallel.experts.planner import Plan, seats_on
from k3train.parallel.experts.tape import wide_leaf

EXPERTS, TOP_K, LATENT, WIDTH, CAPS, TOKENS = 896, 16, 3584, 3072, (4.0, 25.0), 8192
SKEWS = 0, 1, 5, 10, 20
ROW_MIB, EXPERT_MIB = 2 * LATENT / 2**20, 2 * 3 * WIDTH * LATENT / 2**20


def skew_of(chosen: Tensor) -> float:
    return chosen.flatten().bincount().max().item() * EXPERTS / chosen.numel() - 1


def route(ranks: int, skew: float) -> Tensor:  # [R, S, K]
    """Tokens sample their experts from log-normal odds, whose spread is bisected to give this skew."""
    torch.manual_seed(0)
    liking, noise = torch.randn(EXPERTS), -torch.empty(ranks, TOKENS, EXPERTS).exponential_().log()
    low, high = 0.0, 4.0
    for _ in range(12):
        middle = (low + high) / 2
        too_even = skew_of((noise[:4] + middle * liking).topk(TOP_K).indices) < skew
        low, high = (middle, high) if too_even else (low, middle)
    return (noise + low * liking).topk(TOP_K).indices.int()


def matrices(held: int) -> list[Tensor]:
    shapes = (held, 2 * WIDTH, LATENT), (held, LATENT, WIDTH)
    return [wide_leaf(torch.empty(shape, dtype=torch.bfloat16).normal_(std=0.02)) for shape in shapes]


def planners(chosen: Tensor, balanced: bool) -> list[Callable[[], Plan]]:
    counts = torch.stack([own.flatten().bincount(minlength=EXPERTS) for own in chosen]).int()
    plan = plan_on(chosen.device)
    return [partial(plan, own, EXPERTS, rank, lambda _: counts, balanced) for rank, own in enumerate(chosen)]


def back_to_back(works: list[Work]) -> Tensor:
    """The milliseconds of each, after a warm-up. Launches hide behind the kernels before them."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(works) + 1)]
    for work, mark in zip([works[0], *works], marks, strict=True):
        work()
        mark.record()
    torch.cuda.synchronize()
    return torch.tensor([start.elapsed_time(end) for start, end in pairwise(marks)])


def slowest_millis(works: list[Work]) -> float:
    """Times the slowest again, since the largest of many single readings is mostly noise."""
    slowest = works[back_to_back(works).argmax()]
    return back_to_back([slowest] * 3).median().item()


def replay(chosen: Tensor, balanced: bool, own: list[Tensor], slots: list[Tensor]) -> Figures:
    shares, seats, tokens, loans = map(torch.stack, zip(*(plan() for plan in planners(chosen, balanced)), strict=True))
    ranks, pairs, traffic = len(chosen), shares[0].sum(0), tokens.sum(2)
    x, grad = torch.randn(2, traffic.sum(0).max(), LATENT, dtype=torch.bfloat16)

    def work(seated: Tensor, pairs: int) -> None:
        rows, weights = x[: len(seated)].requires_grad_(), torch.full(seated.shape, 1 / TOP_K, requires_grad=True)
        answers = experts(rows, weights, seated, *own, CAPS, pairs, slots if balanced else ())
        torch.autograd.grad(answers, [rows, weights, *own, *slots], grad[: len(seated)], allow_unused=True)

    fullest_first = pairs.argsort(descending=True).tolist()  # so that the warm-up allocates enough for all
    tables = [(seats_on(r, seats[tokens[:, r]], EXPERTS // ranks), int(pairs[r])) for r in fullest_first]
    return {
        "ms": slowest_millis([partial(work, *table) for table in tables]),
        "Pairs": int(pairs.max()),
        "Buffer MiB": int(pairs.max()) * ROW_MIB,
        "Tokens in, MiB": int((traffic.sum(0) - traffic.diag()).max()) * ROW_MIB,
        "Borrowed MiB": int(loans.sum((0, 2)).max()) * EXPERT_MIB,
        "Lent MiB": int(loans.sum((1, 2)).max()) * EXPERT_MIB,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=16, choices=[16, 32, 64])
    ranks = parser.parse_args().ranks
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    with torch.device("cuda"):
        own, slots = matrices(EXPERTS // ranks), matrices(EXPERTS // ranks)
        for matrix in own:  # the slots' gradients start from zero in every backward, as in the dispatcher
            attach_sum(matrix, torch.zeros(matrix.shape))
        rows = [
            (f"{skew_of(chosen):.1f}", name, replay(chosen, name == "balanced", own, slots))
            for chosen in map(partial(route, ranks), SKEWS)
            for name in ("plain", "balanced")
        ]
        plans = {skew: planners(route(64, skew), balanced=True)[-1] for skew in (SKEWS[0], SKEWS[-1])}

    table = Table("Skew", "Dispatch", *rows[0][2], box=box.MARKDOWN)
    for skew, name, figures in rows:
        table.add_row(skew, name, *(f"{value:,.{int(key == 'ms')}f}" for key, value in figures.items()))
    Console(width=160).print(table)
    even, *skewed = (figures["ms"] for _, name, figures in rows if name == "balanced")
    print(f"On {ranks} ranks, balanced takes at most {max(skewed) / even:.3f} times its unskewed time.")
    for skew, plan in plans.items():
        print(f"Planning for 64 ranks at skew {skew}: {millis(plan):.3f} ms, {kernel_millis(plan):.3f} in kernels.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}")


if __name__ == "__main__":
    main()
