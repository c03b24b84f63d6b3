"""Checks and times each op and the whole step beside the peer, on one GPU, and prints the ratios.

python -m benchmarks               everything
python -m benchmarks kda step      the cases whose names hold one of these words
python -m benchmarks --ours        without the peer, which takes minutes to compile
python -m benchmarks --kernels     also list where each step's time goes
"""

import argparse
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.parts import PARTS
from benchmarks.steps import STEPS
from benchmarks.timing import Figures, release

CASES = PARTS | STEPS
WARMING_GIB = 64


def work(name: str, side: str, turns: Any, kernels: bool) -> Figures:
    """All processes compile at once, within the card's memory. Then each has the machine to itself."""
    case, (memory, claiming, warm, alone) = CASES[name], turns
    try:
        try:
            with claiming:
                for _ in range(case.warming_gib):
                    memory.acquire()
            case.warm(side)
        finally:
            release()
            for _ in range(case.warming_gib):
                memory.release()
            warm.wait()
        with alone:
            try:
                figures = case.measure(side, kernels)
            finally:
                release()
        print(name, side, figures, flush=True)
        return figures
    except Exception:
        print(f"{name}, {side}, failed:\n{traceback.format_exc(limit=-4)}", flush=True)
        return {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--ours", action="store_true")
    parser.add_argument("--kernels", action="store_true")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    names = [name for name in CASES if any(word in name for word in args.words)]
    jobs = [(name, "ours") for name in names]
    jobs += [(peer, "peer") for peer in {CASES[name].peer or name for name in names} if not args.ours]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        turns = manager.Semaphore(WARMING_GIB), manager.Lock(), manager.Barrier(len(jobs)), manager.Lock()
        futures = {job: pool.submit(work, *job, turns, args.kernels) for job in reversed(jobs)}
        results = {job: future.result() for job, future in futures.items()}

    table = Table("Case", "Figure", "Peer", "k3train", "Peer / k3train", box=box.MARKDOWN)
    for name in names:
        peers = results.get((CASES[name].peer or name, "peer"), {})
        for figure, ours in results[name, "ours"].items():
            peer = peers.get(figure)
            table.add_row(
                name, figure, f"{peer:.4g}" if peer else "", f"{ours:.4g}", f"{peer / ours:.2f}" if peer else ""
            )
    Console(width=160, markup=False).print(table)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {version('triton')}")
    raise SystemExit(not all(results.values()))


if __name__ == "__main__":
    main()
