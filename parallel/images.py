"""Spreads images over ranks by patch count, and moves rows between ranks that already agree on where each goes."""

import heapq

import numpy as np
import torch
from torch import Tensor

from k3train.parallel.group import Group


def balanced_ranks(patches: np.ndarray, ranks: int) -> np.ndarray:
    """A rank for each item: from the largest item down, the one with the fewest patches so far."""
    chosen, loads = np.zeros(len(patches), np.int64), [(0, rank) for rank in range(ranks)]
    for item in np.argsort(-patches, kind="stable").tolist() if ranks > 1 else ():
        load, rank = loads[0]
        chosen[item] = rank
        heapq.heapreplace(loads, (load + int(patches[item]), rank))
    return chosen


def deliver(rows: Tensor, to: np.ndarray, origins: np.ndarray, group: Group) -> Tensor:
    """Sends each row `to` a rank. Row i of the result is the next from rank `origins[i]`. Gradients go back."""
    if group.size == 1:
        return rows
    leaving, arriving = (torch.from_numpy(x).to(rows.device).argsort(stable=True) for x in (to, origins))
    sent, received = (np.bincount(x, minlength=group.size).tolist() for x in (to, origins))
    return group.exchange(rows.index_select(0, leaving), sent, received).index_select(0, arriving.argsort())
