"""Runs the kernel path on meta tensors: to see what it allocates, or to compile all of its kernels side by side."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.runtime.jit import JITFunction

from k3train.ops import card
from k3train.ops.dispatch import forced, in_fp8


@contextmanager
def rehearsing(
    on: card.Card = card.ASSUMED, compile: Callable[[Callable[[], Any]], None] | None = None
) -> Iterator[None]:
    """Nothing is launched. `compile` gets, for each launch, a function that returns its kernel."""
    run = JITFunction.run

    def instead(kernel: JITFunction, *args: Any, **kwargs: Any) -> None:
        if compile:
            compile(partial(run, kernel, *args, **kwargs | {"warmup": True}))

    path = forced("fp8" if in_fp8() else "kernel")
    with patch.object(JITFunction, "run", instead), patch.object(card, "ASSUMED", on), path:
        yield


@contextmanager
def compiling_together(device: torch.device) -> Iterator[None]:
    """A rehearsal that leaves its kernels compiled for the device. One after another, they would take a minute."""
    kernels: set[Any] = set()
    with ThreadPoolExecutor() as pool:
        with triton.AsyncCompileMode(pool), rehearsing(card.card(device), lambda kernel: kernels.add(kernel())):
            yield
        ready = {kernel.result() if hasattr(kernel, "result") else kernel for kernel in kernels}
        # Triton 3.6 builds each launcher with a C compiler. These only fill its cache: launchers share one module name,
        # so two that load at once can swap functions.
        build = triton.runtime.driver.active.launcher_cls
        list(pool.map(lambda kernel: build(kernel.src, kernel.metadata), ready))
