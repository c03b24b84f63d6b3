"""The ways to ask a run to save and exit, and a watch for ranks that hang."""

import faulthandler
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from k3train.config.recipe import Recipe
from k3train.parallel.mesh import Mesh

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
STOP_FILE = "STOP"


@contextmanager
def stop_requests(recipe: Recipe, mesh: Mesh, launched: float) -> Iterator[Callable[[], bool]]:
    """Yields a question for all ranks to ask after each step. They get the same answer.

    `launched` is a reading of `time.monotonic`.
    """
    deadline = launched + 60 * (recipe.run.minutes or float("inf"))
    file, signalled = Path(recipe.run.dir, STOP_FILE), []

    def note(number: int, _: object) -> None:
        signalled.append(number)
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)  # a second Ctrl-C ends the run at once

    def watch() -> None:
        """Shortly before its peers time out, each rank that is stuck, or waits for one, prints where."""
        if mesh.world.size > 1:
            turn = mesh.world.rank % 16 / 100  # or the ranks of a node would write over each other
            faulthandler.dump_traceback_later((0.8 + turn) * recipe.parallel.timeout, file=2)

    def asked() -> bool:
        watch()
        here = bool(signalled) or time.monotonic() > deadline or (mesh.leads and file.exists())
        return bool(mesh.world.max_(torch.tensor(int(here), device=mesh.device))) if mesh.world.size > 1 else here

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    heeded = [number for number in SIGNALS if not (number == signal.SIGHUP and under_nohup)]
    before = {number: signal.signal(number, note) for number in heeded}
    watch()
    try:
        yield asked
    finally:
        faulthandler.cancel_dump_traceback_later()
        for number, handler in before.items():
            signal.signal(number, handler)
    if mesh.leads:
        file.unlink(missing_ok=True)
