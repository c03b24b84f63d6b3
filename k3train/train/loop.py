"""The training loop."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext

import torch

from k3train.config.recipe import Recipe
from k3train.errors import require
from k3train.train.batches import MicroBatch
from k3train.train.display import Display
from k3train.train.metrics import Metrics, Row
from k3train.train.run import Run
from k3train.train.setup import started
from k3train.train.summary import summary


def pretrain(recipe: Recipe) -> None:
    with started(recipe) as run:
        if not run.mesh.leads:
            for _ in steps(run):
                pass
            return
        with closing(Metrics(recipe, run.resumed_step)) as metrics, closing(Display(run.curriculum)) as display:
            display.summary(summary(run))
            for row in steps(run):
                metrics.write(row)
                display.step(row)
        display.say(f"Done: {run.checkpoints.path(max(run.last_step, run.resumed_step))}")


def steps(run: Run) -> Iterator[Row]:
    """Trains, and yields each step's figures before its checkpoint, so that no saved step goes unrecorded."""
    recipe, skipped, clock = run.recipe, 0, time.perf_counter()
    for step, micros in _read_ahead(run):
        with _traced(run, step):
            outcome = run.trainer.step(micros, run.lr(step))
        skipped = 0 if outcome.finite else skipped + 1
        now = time.perf_counter()
        row, clock = run.row(step, outcome, now - clock), now
        evaluating = step % recipe.eval.every == 0 or step in run.stage_ends
        saving = step % recipe.checkpoint.every == 0 or step in (*run.stage_ends, run.last_step)
        yield row | run.evaluate(step) if evaluating else row
        require(
            skipped <= recipe.optim.max_skips,
            f"The gradient was not finite in steps {step - skipped + 1} to {step}, so they changed nothing. "
            "Lower optim.lr, or look at those batches.",
        )
        if saving:
            run.save(step)
        if evaluating or saving:
            clock = time.perf_counter()


def _read_ahead(run: Run) -> Iterator[tuple[int, list[MicroBatch]]]:
    """Each step with its batch, which a thread read during the step before."""
    with ThreadPoolExecutor(1) as reader:
        coming = None
        for step in range(run.resumed_step + 1, run.last_step + 1):
            micros = coming.result() if coming else run.batch(step)
            coming = reader.submit(run.batch, step + 1) if step < run.last_step else None
            yield step, micros


def _traced(run: Run, step: int) -> AbstractContextManager[object]:
    if step not in run.recipe.run.profile:
        return nullcontext()
    path = run.folder / "traces" / f"step-{step}-rank-{run.mesh.world.rank}.json.gz"
    path.parent.mkdir(exist_ok=True)
    return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)))
