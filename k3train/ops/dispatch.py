"""Chooses between an op's reference and its kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from typing import Any, Literal

import torch

Path = Literal["reference", "kernel", "fp8"]  # fp8 is the kernels, with their large products in fp8

_forced: Path | None = None  # not a ContextVar: recomputation calls ops from autograd's own threads


def path_for(device: torch.device, dtype: torch.dtype) -> Path:
    """The path that ops take on activations of this device and dtype."""
    return _forced or ("kernel" if device.type == "cuda" and dtype == torch.bfloat16 else "reference")


def in_fp8() -> bool:
    return _forced == "fp8"


@contextmanager
def forced(path: Path | None) -> Iterator[None]:
    """Send every op down one path. None leaves the choice to device and dtype."""
    global _forced
    before, _forced = _forced, path
    try:
        yield
    finally:
        _forced = before


def with_kernel[**P, R](reference: Callable[P, R], dtype: torch.dtype | None = None) -> Callable[P, R]:
    """Pair a function of `reference.py` with its namesake in `kernel.py`.

    The first argument's device and dtype decide between them. `dtype` stands in for an op whose input is always fp32.
    """

    @cache
    def kernel() -> Callable[P, R]:  # imported on first use, since Triton has no build for macOS or Windows
        return getattr(import_module(reference.__module__.replace(".reference", ".kernel")), reference.__name__)

    @wraps(reference)
    def op(*args: P.args, **kwargs: P.kwargs) -> R:
        given: Any = args[0] if args else kwargs[reference.__code__.co_varnames[0]]
        x = given[0] if isinstance(given, Sequence) else given
        return (reference if path_for(x.device, dtype or x.dtype) == "reference" else kernel())(*args, **kwargs)

    return op
