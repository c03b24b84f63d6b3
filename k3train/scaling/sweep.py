"""A sweep from start to end: one token store, the cost, the points, the forecast and its run, the report."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from k3train.data import Curriculum, Loader, TokenStore, prepare_store, supply
from k3train.errors import UserError, require
from k3train.files import writing
from k3train.fitting.config import FitConfig
from k3train.report.sweep import publish
from k3train.scaling import records
from k3train.scaling.config import SweepConfig
from k3train.scaling.cost import cost, still_to_do
from k3train.scaling.forecast import forecast, planned, settle
from k3train.scaling.grid import Grid, Ladder, Point
from k3train.scaling.local import Local
from k3train.scaling.slurm import Slurm


def sweep(config: SweepConfig) -> None:
    folder, grid = Path(config.output), Grid(config)
    stored = records.read(folder / records.MANIFEST)
    is_free = not folder.exists() or (
        folder.is_dir() and {f.name for f in folder.iterdir()} <= {".lock", "sweep.partial"}
    )
    require(stored or is_free, f"{folder} holds something other than a sweep: set another output.")
    kind = Local if config.launcher == "local" else Slurm  # it may refuse, so it comes before the data
    launcher = None if config.dry_run else kind(grid)
    manifest = _choose_data(grid, stored)
    ladders = grid.ladders()
    points = [point for ladder in ladders for point in ladder]
    larger = planned(grid, points)
    for point in [*points, *larger]:
        records.require_unchanged(point)
    _require_data(grid, [ladder[-1] for ladder in ladders] + larger * bool(config.forecast.width))
    print(cost(ladders, sum(point.flops for point in larger if not records.result(point))), flush=True)
    if not launcher:
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    fit = FitConfig(runs=str(folder), output=str(folder), baseline=config.baseline)
    with records.locked(folder / ".lock", wait=False), closing(launcher):
        records.write(folder / records.MANIFEST, manifest)
        failures = _train(launcher, ladders, points)
        try:
            if config.forecast.times and not failures:
                runs = forecast(grid, points, fit)
                _require_data(grid, runs)
                if unfinished := [run for run in runs if not records.result(run)]:
                    print(*settle(folder, unfinished), sep="\n", flush=True)
                failures = _train(launcher, [[run] for run in runs], points)
                print(*settle(folder, runs), sep="\n", flush=True)
        except UserError:  # the points have a report all the same
            publish(fit)
            raise
    publish(fit)
    require(not failures, f"Failed points: {len(failures)}, as said above. The same command tries them again.")


def _train(launcher: Local | Slurm, ladders: Sequence[Ladder], table: Sequence[Point]) -> dict[str, str]:
    """Runs what is unfinished, the dearest first, and keeps runs.csv current. Returns why each failed point did."""
    folder, failures = Path(launcher.config.output), dict[str, str]()
    points = [point for ladder in ladders for point in ladder]
    waiting = [point for point in points if not records.result(point)]
    records.write_table(folder, table, failures)
    unfinished = [ladder for ladder in ladders if still_to_do(ladder)[0]]
    for failed in launcher.run(sorted(unfinished, key=lambda ladder: -still_to_do(ladder)[1])):
        failures |= {point.name: why for ladder, why in failed for point in ladder if not records.result(point)}
        ended = [point for point in waiting if point.name in failures or records.result(point)]
        for point in ended:
            waiting.remove(point)
            outcome = records.result(point)
            said = f"held-out loss {outcome['loss']:.4f}" if "loss" in outcome else outcome.get("status")
            count = f"{len(points) - len(waiting)}/{len(points)}"
            print(f"{count} {point.name}: {said or f'failed. {failures[point.name]}'}", flush=True)
        if ended:
            records.write_table(folder, table, failures)
    return failures


def _choose_data(grid: Grid, stored: records.Record) -> records.Record:
    """Gives the grid its store, which is the same for as long as the sweep lasts. Returns what records that."""
    longest = max(ladder[-1].tokens for ladder in grid.ladders())
    budget = stored.get("budget") or math.ceil(longest * (grid.config.forecast.times or 1))  # sizes the built-in corpus
    earlier = Path(stored["store"]) if stored else None
    text_only = not any(grid.recipe(line).model.vision.layers for line in grid.lines)
    grid.store = store = TokenStore(prepare_store(grid.data, budget, earlier, text_only))
    require(
        stored.get("fingerprint") in (None, store.fingerprint),
        f"The sweep in {grid.config.output} began on other data, {stored.get('store')}: use that, or another output.",
    )
    require(store.held_out_tokens, f"{store.folder} has no held-out text to score points on: prepare it with some.")
    return {"store": str(store.folder.absolute()), "fingerprint": store.fingerprint, "budget": budget}


def _require_data(grid: Grid, points: Sequence[Point]) -> None:
    assert grid.store
    store, most = grid.store, grid.config.passes
    for point in {repr(point.recipe.curriculum): point for point in points}.values():
        loader = Loader(store, Curriculum(point.recipe.curriculum.stages), seed=0)
        passes = max(row.passes for row in supply(loader) if row.source != "synthetic")
        require(
            passes <= most,
            f"{point.name} would read the data {passes:.2f} times, and repeated text bends a law: give more data than "
            f"these {store.train_tokens:,} tokens, leave the point out with token_range, or raise passes={most:g}.",
        )
    vocab = min(point.recipe.model.vocab for point in points)
    require(store.vocab_size <= vocab, f"The data has {store.vocab_size} kinds of token: raise model.vocab={vocab}.")
