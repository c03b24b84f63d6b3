"""The user's own filter: a function, named as `module:function`, that gives each of a list of texts a score."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from k3train.errors import UserError, require


def scores(name: str, texts: list[str]) -> np.ndarray:
    found = np.asarray(_load(name)(texts))
    is_valid = found.shape == (len(texts),) and found.dtype.kind in "biuf"
    require(is_valid, f"scorer={name} must return one number for each text.")
    return found


def scorer_files(name: str) -> list[Path]:
    """The file of the module that defines the scorer, if it has one."""
    file = getattr(inspect.getmodule(_load(name)), "__file__", None)
    return [Path(file)] if file else []


def _load(name: str) -> Callable[[list[str]], Sequence[float]]:
    try:
        scorer = resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot load scorer={name}: {error}. Use module:function, on PYTHONPATH.") from None
    require(callable(scorer), f"scorer={name} is not a function: use module:function.")
    return scorer
