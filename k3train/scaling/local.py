"""Spreads ladders over this machine. A worker takes one after another, so it starts Python and loads a kernel once."""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from threading import Thread

import torch

from k3train.errors import require
from k3train.plan.choose import ROOM, Planner
from k3train.plan.machines import GIB, this_machine
from k3train.scaling.config import SweepConfig
from k3train.scaling.grid import Grid, Ladder

IDLE = GIB / 2  # a process with torch loaded, before it holds a model
Failures = list[tuple[Ladder, str]]


class Local:
    def __init__(self, grid: Grid) -> None:
        self.config, device = (config := grid.config), grid.device
        cores = torch.get_num_threads()  # which heeds OMP_NUM_THREADS and the process's affinity
        gpus = 0 if device == "cpu" else torch.cuda.device_count()
        if gpus or device == "cuda":
            require(config.ranks <= gpus, f"ranks={config.ranks} found {gpus} GPUs: lower it, or set run.device=cpu.")
            names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
            groups = zip(*[iter(names[:gpus])] * config.ranks, strict=False)
            self.seats = [",".join(group) for group in groups] * (config.workers or 1)
        else:
            self.seats = [""] * (config.workers or max(min(cores, _processes_that_fit(grid)) // config.ranks, 1))
        # Cores with no ladder stay idle: on a busy machine, threads make a small model many times slower.
        self.threads = max(cores // (len(self.seats) * config.ranks), 1)
        self.workers: dict[int, Worker] = {}

    def run(self, ladders: Sequence[Ladder]) -> Iterator[Failures]:
        """Yields now and then, until all have ended: the ladders that failed meanwhile, each with the reason."""
        waiting, busy = list(reversed(ladders)), dict[int, Ladder]()
        while waiting or busy:
            for seat in [seat for seat in range(len(self.seats)) if seat not in busy][: len(waiting)]:
                if seat not in self.workers:
                    self.workers[seat] = Worker(self.seats[seat], self.threads, self.config)
                busy[seat] = waiting.pop()
                self.workers[seat].give(busy[seat])
            ready, failures = wait([self.workers[seat].pipe for seat in busy], timeout=0.5), []
            for seat in [seat for seat in busy if self.workers[seat].pipe in ready]:
                ladder = busy.pop(seat)
                if reason := self.workers[seat].answer():
                    self.workers.pop(seat).process.join()
                    failures.append((ladder, reason))
            yield failures

    def close(self) -> None:
        """A point under way saves first."""
        for worker in self.workers.values():
            worker.process.terminate()
        for worker in self.workers.values():
            worker.pipe.close()
            worker.process.join()


def _processes_that_fit(grid: Grid) -> int:
    """In the host's memory, of which each point plans as if it had all."""
    host, ranks = this_machine(torch.device("cpu")), grid.config.ranks
    shapes = map(grid.recipe, {line._replace(lr=1, seed=None) for line in grid.lines})
    needed = max(plan.needed for recipe in shapes for plan in Planner.of(recipe, ranks, host.running(recipe)).plans())
    return int(ROOM * host.memory / (needed + IDLE))


class Worker:
    def __init__(self, gpus: str, threads: int, config: SweepConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, gpus, threads, config.ranks, config.checkpoints))
        self.process.start()
        theirs.close()

    def give(self, ladder: Ladder) -> None:
        with suppress(ConnectionError):  # `answer` will say that it has died
            self.pipe.send(ladder)

    def answer(self) -> str | None:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"Its worker died with exit code {self.process.exitcode}."


def _serve(pipe: Connection, gpus: str, threads: int, ranks: int, keep_checkpoints: bool) -> None:
    """Ends after a failure, which may have left CUDA unusable."""
    os.environ |= {"CUDA_VISIBLE_DEVICES": gpus, "OMP_NUM_THREADS": str(threads)}
    torch.set_num_threads(threads)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C too, and ends its workers
    Thread(target=_end_with_parent, daemon=True).start()

    from k3train.scaling.ladder import climb

    with suppress(EOFError, ConnectionError):
        reason = None
        while not reason:
            pipe.send(reason := climb(pipe.recv(), ranks, keep_checkpoints))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
