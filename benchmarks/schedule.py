"""Runs each case and side in a process of its own."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks.parts import PARTS
from benchmarks.steps import STEPS
from benchmarks.timing import Figures, release

CASES = PARTS | STEPS
WARMING_GIB = 64


def _work(name: str, side: str, turns: Any, kernels: bool) -> Figures:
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


def measure(jobs: list[tuple[str, str]], kernels: bool) -> dict[tuple[str, str], Figures]:
    """The figures of each case and side; none for one that failed."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        turns = manager.Semaphore(WARMING_GIB), manager.Lock(), manager.Barrier(len(jobs)), manager.Lock()
        futures = {job: pool.submit(_work, *job, turns, kernels) for job in reversed(jobs)}
        return {job: future.result() for job, future in futures.items()}
