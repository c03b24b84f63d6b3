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
from k3train.scaling.cost import dearest_first
from k3train.scaling.grid import Ladder

IDLE = GIB / 2  # a process with torch loaded, before it holds a model
Failures = list[tuple[Ladder, str]]


class Local:
    def __init__(self, config: SweepConfig, device: str) -> None:
        self.config = config
        self.cores = torch.get_num_threads()  # which heeds OMP_NUM_THREADS and the process's affinity
        self.workers: dict[int, Worker] = {}
        self.cards: list[str] = []  # for each point that may run at once, with one worker on a GPU
        gpus = 0 if device == "cpu" else torch.cuda.device_count()
        if gpus or device == "cuda":
            require(config.ranks <= gpus, f"ranks={config.ranks} found {gpus} GPUs: lower it, or set run.device=cpu.")
            names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",")
            groups = zip(*[iter(names[:gpus])] * config.ranks, strict=False)
            self.cards = [",".join(group) for group in groups]

    def seats(self, ladders: Sequence[Ladder]) -> list[str]:
        """Each worker's GPUs. Finished ladders count too, so that a resumed sweep has as many threads as before."""
        workers, ranks = self.config.workers, self.config.ranks
        if not (self.cards or workers):
            workers = min(self.cores, _processes_that_fit(ladders, ranks)) // ranks
        return ((self.cards or [""]) * (workers or 1))[: len(ladders)]

    def run(self, ladders: Sequence[Ladder]) -> Iterator[Failures]:
        """Yields now and then, until all have ended: the ladders that failed meanwhile, each with the reason."""
        waiting, busy, seats = dearest_first(ladders)[::-1], dict[int, Ladder](), self.seats(ladders)
        threads = max(self.cores // (len(seats) * self.config.ranks), 1)
        while waiting or busy:
            for seat in [seat for seat in range(len(seats)) if seat not in busy][: len(waiting)]:
                if seat not in self.workers:
                    self.workers[seat] = Worker(seats[seat], self.config)
                busy[seat] = waiting.pop()
                self.workers[seat].give(busy[seat], threads)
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


def _processes_that_fit(ladders: Sequence[Ladder], ranks: int) -> int:
    """In the host's memory, of which each point plans as if it had all."""
    host = this_machine(torch.device("cpu"))
    shapes = {point.line._replace(lr=1, seed=None): point.recipe for *_, point in ladders}.values()
    needed = max(plan.needed for recipe in shapes for plan in Planner.of(recipe, ranks, host.running(recipe)).plans())
    return int(ROOM * host.memory / (needed + IDLE))


class Worker:
    def __init__(self, gpus: str, config: SweepConfig) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, gpus, config.ranks, config.checkpoints))
        self.process.start()
        theirs.close()

    def give(self, ladder: Ladder, threads: int) -> None:
        with suppress(ConnectionError):  # `answer` will say that it has died
            self.pipe.send((ladder, threads))

    def answer(self) -> str | None:
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"Its worker died with exit code {self.process.exitcode}."


def _serve(pipe: Connection, gpus: str, ranks: int, keep_checkpoints: bool) -> None:
    """Ends after a failure, which may have left CUDA unusable."""
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep hears Ctrl-C too, and ends its workers
    Thread(target=_end_with_parent, daemon=True).start()

    from k3train.scaling.ladder import climb

    with suppress(EOFError, ConnectionError):
        reason = None
        while not reason:
            ladder, threads = pipe.recv()
            os.environ["OMP_NUM_THREADS"] = str(threads)  # for the ranks that torchrun starts
            torch.set_num_threads(threads)
            pipe.send(reason := climb(ladder, ranks, keep_checkpoints))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
