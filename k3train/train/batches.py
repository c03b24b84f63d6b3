"""Cuts a rank's rows of a batch into micro-batches of one shape."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config.recipe import Recipe
from k3train.data import Batch
from k3train.model.packing import Packing
from k3train.parallel.context import Context
from k3train.parallel.mesh import Mesh

Reader = Callable[[Sequence[int]], Batch]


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
    context: Context  # the ranks that divide these tokens between them
    work: Work
    activations: str = "keep"
    quantised: bool = False

    def arguments(self, columns: Tensor) -> tuple[Tensor, Tensor, Packing]:
        """The model's, from the columns on its device."""
        tokens, labels, first, real = columns
        packing = Packing.of(first, real.bool(), self.row, self.whole_rows, self.context)
        return self.context.shard(tokens), self.context.shard(labels), packing


def stage_batches(recipe: Recipe, index: int, mesh: Mesh, read: Reader, rows: int | None = None) -> list[MicroBatch]:
    """Micro-batches as this curriculum stage makes them, of a step's rows unless `rows` is given."""
    stage, cp = recipe.curriculum.stages[index], recipe.cp(index)
    micros = micro_batches(read, rows or stage.rows, recipe.run.micro_batch * cp // stage.length, mesh, cp)
    return [micro._replace(activations=recipe.activations(index), quantised=stage.quantised) for micro in micros]


def micro_batches(read: Reader, rows: int, most_rows: int, mesh: Mesh, cp: int) -> list[MicroBatch]:
    """This rank's share of `rows` rows. All ranks get as many micro-batches; `read` pads rows past the end."""
    data_ranks, depth = mesh.stage.size // cp, mesh.pipeline.size
    share = -(-rows // data_ranks)
    count = depth * -(-share // (depth * max(most_rows, 1)))  # pipeline schedules take whole rounds
    indices = np.arange(count * -(-share // count) * data_ranks)[mesh.stage.rank // cp :: data_ranks]
    return [_flatten(read(part.tolist()), Context(mesh.contexts[cp]), mesh.device) for part in np.split(indices, count)]


def _flatten(batch: Batch, context: Context, device: torch.device) -> MicroBatch:
    (rows, length), size = batch.tokens.shape, batch.tokens.size
    columns = torch.empty(4, context.padded(size), dtype=torch.int32, pin_memory=device.type == "cuda")
    first = batch.first + length * np.arange(rows, dtype=np.int32)[:, None]
    np.stack([x.ravel() for x in (batch.tokens, batch.labels, first, batch.real)], out=columns.numpy()[:, :size])
    columns.numpy()[:, size:] = [[0], [-100], [size], [False]]
    pairs = np.sum(np.arange(1, length + 1) - batch.first, where=batch.real)
    work = Work(int(batch.real.sum()), int((batch.labels >= 0).sum()), int(pairs), batch.text_bytes)
    return MicroBatch(columns, length, work.tokens == size and not batch.first.any(), context, work)


def total_work(micros: Sequence[MicroBatch], mesh: Mesh) -> Work:
    """Of all ranks' micro-batches, each counted once."""
    mine = torch.tensor([micro.work for micro in micros]).sum(0)
    total = mesh.stage.sum_(mine.to(mesh.device)) if mesh.stage.size > 1 else mine
    return Work(*(total // micros[0].context.group.size).tolist())
