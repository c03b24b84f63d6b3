"""Side branches of a CUDA graph, for work that nothing waits for. It fills what the main branch leaves idle.

Outside a recording such work just runs in turn: forking a stream would cost the host more than it saves.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

LANES = 8
MOST_PENDING = 12  # about a layer's gradients; pending work keeps its inputs in memory

_pending: deque[tuple[torch.cuda.Event, Callable[[], object]]] | None = None


@contextmanager
def branching() -> Iterator[None]:
    global _pending
    _pending = deque()
    try:
        yield
    finally:
        join()  # or the end of the recording would fail, and hide the first error
        _pending = None


def aside(work: Callable[[], object], lane: int = 0) -> None:
    """Run it after all that came before, and in order within its lane. Nothing may change its inputs until `join`."""
    if _pending is None:
        work()
        return
    stream = _stream(lane % LANES)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    _pending.append((stream.record_event(), work))
    join(leaving=MOST_PENDING)


def join(leaving: int = 0) -> None:
    while _pending and len(_pending) > leaving:
        _pending.popleft()[0].wait()


@cache
def _stream(lane: int) -> torch.cuda.Stream:
    return torch.cuda.Stream()
