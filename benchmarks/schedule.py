"""Runs each case and side in a process of its own. All compile at once; then each has the card to itself, and ends."""

import multiprocessing
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.parts import PARTS
from benchmarks.steps import STEPS
from benchmarks.timing import Figures, release

CASES = PARTS | STEPS  # the largest come last, when fewest other processes hold some of the card's memory
CONTEXT_GIB = 0.7  # what a waiting process holds of the card


def measure(jobs: list[tuple[str, str]], kernels: bool) -> dict[tuple[str, str], Figures]:
    """The figures of each case and side; none for one that failed."""
    context, workers = multiprocessing.get_context("spawn"), {}
    free = max(int(torch.cuda.get_device_properties(0).total_memory / 2**30 - CONTEXT_GIB * len(jobs)), 1)
    memory = free, context.Semaphore(free), context.Lock()
    for job in sorted(jobs, key=lambda job: list(CASES).index(job[0])):
        mine, theirs = context.Pipe()
        process = context.Process(target=_work, args=(*job, kernels, theirs, *memory))
        process.start()
        theirs.close()
        workers[job] = process, mine
    for _, pipe in workers.values():
        with suppress(EOFError):
            pipe.recv()
    results: dict[tuple[str, str], Figures] = {job: {} for job in jobs}
    for job, (process, pipe) in workers.items():
        with suppress(EOFError, ConnectionError):
            pipe.send("your turn")
            results[job] = pipe.recv()
            print(*job, results[job], flush=True)
        process.kill()  # quicker than its own exit
        process.join()
    return results


def _work(name: str, side: str, kernels: bool, pipe: Connection, free: int, memory: Any, claiming: Any) -> None:
    case = CASES[name]
    gib = 0 if side == "ours" and name in STEPS else min(case.warming_gib, free)  # our steps compile on meta tensors
    try:
        with claiming:
            for _ in range(gib):
                memory.acquire()
        try:
            case.warm(side)
        finally:
            release()
            for _ in range(gib):
                memory.release()
        pipe.send("warm")
        pipe.recv()
        pipe.send(case.measure(side, kernels))
    except Exception:
        print(f"{name}, {side}, failed:\n{traceback.format_exc(limit=-4)}", flush=True)
