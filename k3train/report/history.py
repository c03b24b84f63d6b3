"""A run's metrics as columns, and thinned out for a plot without losing a spike."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow.json import read_json

from k3train.errors import UserError, require

METRICS = "metrics.jsonl"
MOST_POINTS = 500

History = dict[str, np.ndarray]  # [steps] each; nan where a step has no such figure


class Thinned(NamedTuple):
    tokens: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def read_history(folder: Path) -> History:
    path = folder / METRICS
    text = path.read_bytes()
    whole = text.rfind(b"\n") + 1  # a run may be writing its last line
    require(whole, f"{path} has no step yet: try again after the run's first.")
    try:
        table = read_json(pa.BufferReader(pa.py_buffer(text)[:whole]))
        history = {name: table[name].cast(pa.float64(), safe=False).to_numpy() for name in table.column_names}
    except pa.ArrowException as error:
        raise UserError(f"{path} is damaged ({error}): remove the line that is not a step's.") from None
    for name in ("step", "stage", "tokens", "seq_len", "loss", "grad_norm", "tokens_per_s"):
        require(name in history, f"{path} has no {name}: name a folder that pretrain wrote.")
    return history


def stage_starts(history: History) -> np.ndarray:
    """The first row of each stage."""
    return np.flatnonzero(np.diff(history["stage"], prepend=0))


def thinned(history: History, name: str) -> Thinned:
    """Over stretches of as many tokens each, none of which crosses into another stage."""
    known = np.isfinite(history[name])
    tokens, values, stage = (history[column][known] for column in ("tokens", name, "stage"))
    stretch = tokens * MOST_POINTS // history["tokens"][-1] if len(tokens) > MOST_POINTS else tokens
    starts = np.flatnonzero(np.diff(stretch + stage, prepend=-1))
    counts = np.diff(starts, append=len(tokens))
    middle, mean = (np.add.reduceat(column, starts) / counts for column in (tokens, values))
    return Thinned(middle, mean, np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts))
