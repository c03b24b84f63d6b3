"""Runs tasks in this process, in local processes or on a Ray cluster, under a progress bar."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import Progress

from k3train.data.config import DataConfig
from k3train.data.processes import process_pool, usable_cores
from k3train.errors import UserError, require

Starmap = Callable[[Callable[..., Any], Sequence[tuple]], Iterable[Any]]
BYTES_PER_WORKER = 16 << 20
"""This takes about as long as a worker's start, and workers start side by side."""
PLAIN_LINE_SECONDS = 10


class Workers:
    def __init__(self, starmap: Starmap) -> None:
        self._starmap, self._console = starmap, Console(stderr=True)

    def run[T](self, title: str, function: Callable[..., T], tasks: Sequence[tuple]) -> list[T]:
        """`function(*task)` for each task, in order."""
        results, shown = [], time.monotonic()
        with Progress(console=self._console, transient=True, disable=not self._console.is_terminal) as progress:
            bar = progress.add_task(title, total=len(tasks))
            for result in self._starmap(function, tasks):
                results.append(result)
                progress.advance(bar)
                if not self._console.is_terminal and time.monotonic() - shown > PLAIN_LINE_SECONDS:
                    self._console.print(f"{title}: {len(results)} of {len(tasks)}", highlight=False)
                    shown = time.monotonic()
        return results


def here[T](function: Callable[..., T], tasks: Sequence[tuple]) -> Iterator[T]:
    return (function(*task) for task in tasks)


@contextmanager
def start_workers(config: DataConfig, size: int, parts: int) -> Iterator[Workers]:
    """Workers for `parts` parts of `size` bytes in all."""
    count = min(config.workers or min(usable_cores(), size // BYTES_PER_WORKER), parts)
    if config.ray:
        with _ray(config.ray) as starmap:
            yield Workers(starmap)
    elif count > 1:
        with _processes(count) as starmap:
            yield Workers(starmap)
    else:
        yield Workers(here)


@contextmanager
def _processes(count: int) -> Iterator[Starmap]:
    pool = process_pool(count)
    try:
        yield lambda function, tasks: pool.map(function, *zip(*tasks, strict=True))
    except BrokenExecutor:
        raise UserError("A worker was killed, perhaps for memory. Run again to resume, with fewer workers=.") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _ray(address: str) -> Iterator[Starmap]:
    # Given `local`, Ray would start a cluster, whose head asks the cloud providers' metadata services where it runs.
    target = (os.environ.get("RAY_ADDRESS") or address) if address == "auto" else address
    require(
        re.fullmatch(r"auto|(ray://)?[^/]+:\d+", target),
        f"ray={target} is not a running cluster's address: use HOST:PORT or auto, or leave ray out for local workers.",
    )
    try:
        import ray
    except ImportError:
        raise UserError("ray= needs Ray: pip install ray.") from None

    def starmap[T](function: Callable[..., T], tasks: Sequence[tuple]) -> Iterator[T]:
        remote = ray.remote(function)
        return map(ray.get, [remote.remote(*task) for task in tasks])

    try:
        connection = ray.init(address, logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot reach the Ray cluster at ray={address}: {error}") from None
    with connection:
        try:
            yield starmap
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            raise
