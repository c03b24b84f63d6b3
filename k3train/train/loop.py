"""The training loop."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext

import torch

from k3train.config.recipe import Recipe
from k3train.errors import require
from k3train.train.batches import MicroBatch
from k3train.train.checkpoint import newest_step, step_folder
from k3train.train.display import Display
from k3train.train.metrics import Metrics, Row
from k3train.train.run import Run
from k3train.train.setup import started
from k3train.train.stopping import stop_requests
from k3train.train.summary import summary


def pretrain(recipe: Recipe) -> None:
    launched = time.monotonic()
    with started(recipe) as run, stop_requests(recipe, run.mesh, launched) as stop_asked, _reporting(run) as report:
        for row in steps(run, stop_asked):
            report(row)


def steps(run: Run, stop_asked: Callable[[], bool]) -> Iterator[Row]:
    """Trains, and yields each step's figures before its checkpoint, so that no saved step goes unrecorded."""
    recipe, failures, clock = run.recipe, 0, time.perf_counter()
    for step, micros in _read_ahead(run):
        with _traced(run, step):
            outcome = run.trainer.step(micros, lr := run.lr(step))
        failures = 0 if outcome.finite or lr is None else failures + 1
        now = time.perf_counter()
        row, clock = run.row(step, outcome, now - clock), now
        if step % recipe.eval.every == 0 or step in run.stage_ends:
            row, clock = row | run.evaluate(step), time.perf_counter()
        yield row
        bad = [step - failures + 1, step]
        require(
            failures <= recipe.optim.max_skips,
            f"The gradient was not finite in steps {bad[0]} to {step}, so they changed nothing. "
            f"Lower optim.lr, or pass over those batches with run.skip='{[*recipe.run.skip, bad]}'.",
        )
        run.saver.raise_if_failed()
        stopping = stop_asked() or step == recipe.last_step
        if stopping or step in run.milestones or (step % recipe.checkpoint.every == 0 and not failures):
            run.save(step)
        if stopping:
            break
    run.saver.wait()


@contextmanager
def _reporting(run: Run) -> Iterator[Callable[[Row], object]]:
    if not run.mesh.leads:
        yield lambda row: None
        return
    with closing(Metrics(run.recipe, run.resumed_step)) as metrics, closing(Display(run.curriculum)) as display:
        display.summary(summary(run))

        def report(row: Row) -> None:
            metrics.write(row)
            display.step(row)

        yield report
    step = newest_step(run.folder)
    state = "Finished" if step == run.curriculum.steps else f"Stopped after step {step}, from which it will resume"
    display.say(f"{state}: {step_folder(run.folder, step)}")


def _read_ahead(run: Run) -> Iterator[tuple[int, list[MicroBatch]]]:
    """Each step with its batch, which a thread read during the step before."""
    with closing(run.decoder), ThreadPoolExecutor(1) as reader:
        coming, last = None, run.recipe.last_step
        for step in range(run.resumed_step + 1, last + 1):
            micros = coming.result() if coming else run.batch(step)
            coming = reader.submit(run.batch, step + 1) if step < last else None
            yield step, micros


def _traced(run: Run, step: int) -> AbstractContextManager[object]:
    if step not in run.recipe.run.profile:
        return nullcontext()
    path = run.folder / "traces" / f"step-{step}-rank-{run.mesh.world.rank}.json.gz"
    path.parent.mkdir(exist_ok=True)
    return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)))
