"""Cuts a rank's rows of a batch into micro-batches of one shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.data import Batch
from k3train.model.packing import Packing
from k3train.parallel.mesh import Mesh


class Work(NamedTuple):
    """What a micro-batch holds, or a sum of them."""

    tokens: int  # without padding
    labels: int
    pairs: int  # of a query and a key that it attends to
    text_bytes: int


class MicroBatch(NamedTuple):
    columns: Tensor  # [4, T] int32, so that it reaches the device in one copy: tokens, labels, first, real
    row: int
    whole_rows: bool
    work: Work


def unpack(columns: Tensor, row: int, whole_rows: bool) -> tuple[Tensor, Tensor, Packing]:
    """The model's arguments."""
    tokens, labels, first, real = columns
    return tokens, labels, Packing(first, real.bool(), row, whole_rows)


def micro_batches(read: Callable[[Sequence[int]], Batch], rows: int, most_rows: int, mesh: Mesh) -> list[MicroBatch]:
    """This rank's share of `rows` rows. All ranks get as many micro-batches; `read` pads rows past the end."""
    share = -(-rows // mesh.world.size)
    count = -(-share // max(most_rows, 1))
    indices = np.arange(count * -(-share // count) * mesh.world.size)[mesh.world.rank :: mesh.world.size]
    return [_flatten(read(part.tolist()), mesh.device) for part in np.split(indices, count)]


def _flatten(batch: Batch, device: torch.device) -> MicroBatch:
    rows, length = batch.tokens.shape
    columns = torch.empty(4, rows * length, dtype=torch.int32, pin_memory=device.type == "cuda")
    first = batch.first + length * np.arange(rows, dtype=np.int32)[:, None]
    np.stack([batch.tokens, batch.labels, first, batch.real], out=columns.numpy().reshape(4, rows, length))
    pairs = np.sum(np.arange(1, length + 1) - batch.first, where=batch.real)
    work = Work(int(batch.real.sum()), int((batch.labels >= 0).sum()), int(pairs), batch.text_bytes)
    return MicroBatch(columns, length, not batch.first.any(), work)


def total_work(micros: Sequence[MicroBatch]) -> Tensor:
    """The fields of `Work`, summed, in fp64."""
    return torch.tensor([micro.work for micro in micros], dtype=torch.float64).sum(0)
