"""Cuts a rank's rows of a batch into micro-batches of one shape."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config.recipe import Recipe
from k3train.data import Batch, Decoder
from k3train.data.arrays import ranges
from k3train.data.media.pixels import MERGE, PATCH
from k3train.model.packing import Packing
from k3train.model.stack import VISUAL
from k3train.parallel.context import Context
from k3train.parallel.mesh import Mesh
from k3train.plan.stages import split_rows

Reader = Callable[[Sequence[int]], Batch]
IN_PLACE = Decoder(workers=0)
ITEM = np.dtype([("grid", np.int64, 3), ("start", np.int64), ("decoder", np.int64)])


class Work(NamedTuple):
    """What a micro-batch holds, or a sum of them."""

    tokens: int  # without padding
    labels: int
    pairs: int  # of a query and a key that it attends to
    text_bytes: int
    later_labels: int  # all but each document's first: those of the prediction layer
    visual_tokens: int
    patches: int
    patch_pairs: int  # within items


class Pictures(NamedTuple):
    """A micro-batch's images and clips."""

    table: np.ndarray = np.zeros(0, ITEM)  # each one's grid, its first position, and the rank that decodes it
    pixels: Tensor = torch.zeros(0, 3, PATCH, PATCH, dtype=torch.uint8)  # of those that this rank decodes


class MicroBatch(NamedTuple):
    columns: Tensor  # [4, T] int32, so that it reaches the device in one copy: tokens, labels, first, real
    row: int
    whole_rows: bool
    context: Context  # the ranks that divide these tokens between them
    work: Work
    activations: str = "keep"
    quantised: bool = False
    pictures: Pictures = Pictures()

    def arguments(self, columns: Tensor) -> tuple[Tensor, Tensor, Packing]:
        """The model's, from the columns on its device."""
        tokens, labels, first, real = columns
        packing = Packing.of(first, real.bool(), self.row, self.whole_rows, self.context)
        return self.context.shard(tokens), self.context.shard(labels), packing


def stage_batches(
    recipe: Recipe, index: int, mesh: Mesh, read: Reader, rows: int | None = None, decoder: Decoder = IN_PLACE
) -> list[MicroBatch]:
    """Micro-batches as this curriculum stage makes them, of a step's rows unless `rows` is given."""
    stage, cp = recipe.curriculum.stages[index], recipe.cp(index)
    micros = micro_batches(read, rows or stage.rows, recipe.micro_batch(index) * cp // stage.length, mesh, cp, decoder)
    return [micro._replace(activations=recipe.activations(index), quantised=stage.quantised) for micro in micros]


def micro_batches(
    read: Reader, rows: int, most_rows: int, mesh: Mesh, cp: int, decoder: Decoder = IN_PLACE
) -> list[MicroBatch]:
    """This rank's share of `rows` rows. All ranks get as many micro-batches; `read` pads rows past the end."""
    data_ranks = mesh.stage.size // cp
    count, each = split_rows(rows, most_rows, data_ranks, mesh.pipeline.size)
    indices = np.arange(count * each * data_ranks)[mesh.stage.rank // cp :: data_ranks]
    batches = [read(part.tolist()) for part in np.split(indices, count)]
    return [
        _flatten(batch, pictures, Context(mesh.contexts[cp]), mesh.device)
        for batch, pictures in zip(batches, _pictures(batches, mesh, cp, decoder), strict=True)
    ]


def _pictures(batches: Sequence[Batch], mesh: Mesh, cp: int, decoder: Decoder) -> list[Pictures]:
    """The pipeline and context ranks that read the same rows take turns to decode their items."""
    readers = np.arange(mesh.world.size).reshape(mesh.pipeline.size, -1, cp)[:, mesh.stage.rank // cp]
    turns, tables, coming = cycle(readers.ravel().tolist()), [], []
    for batch in batches:
        dealt, length = [(item, next(turns)) for item in batch.items], batch.tokens.shape[1]
        tables.append(np.array([(item.grid, item.row * length + item.start, rank) for item, rank in dealt], ITEM))
        coming.append(decoder.submit([item for item, rank in dealt if rank == mesh.world.rank]))
    pixels = (torch.from_numpy(wait()) for wait in coming)
    return [
        Pictures(table, x.pin_memory() if mesh.device.type == "cuda" and len(x) else x)
        for table, x in zip(tables, pixels, strict=True)
    ]


def _flatten(batch: Batch, pictures: Pictures, context: Context, device: torch.device) -> MicroBatch:
    (rows, length), size = batch.tokens.shape, batch.tokens.size
    columns = torch.empty(4, context.padded(size), dtype=torch.int32, pin_memory=device.type == "cuda")
    first = batch.first + length * np.arange(rows, dtype=np.int32)[:, None]
    np.stack([x.ravel() for x in (batch.tokens, batch.labels, first, batch.real)], out=columns.numpy()[:, :size])
    columns.numpy()[:, size:] = [[0], [-100], [size], [False]]
    patches, tokens = pictures.table["grid"].prod(1), visual_tokens(pictures.table["grid"])
    columns.numpy()[0, ranges(pictures.table["start"], tokens)] = VISUAL
    seen, labelled = np.arange(1, length + 1) - batch.first, batch.labels >= 0
    text = batch.real.sum(), labelled.sum(), seen.sum(where=batch.real), batch.text_bytes, (labelled & (seen > 1)).sum()
    work = Work(*map(int, (*text, tokens.sum(), patches.sum(), patches @ patches)))
    return MicroBatch(columns, length, work.tokens == size and not batch.first.any(), context, work, pictures=pictures)


def visual_tokens(grids: np.ndarray) -> np.ndarray:
    return grids[:, 1:].prod(1) // MERGE**2


def total_work(micros: Sequence[MicroBatch], mesh: Mesh) -> Work:
    """Of all ranks' micro-batches, each counted once."""
    mine = torch.tensor([micro.work for micro in micros]).sum(0)
    total = mesh.stage.sum_(mine.to(mesh.device)) if mesh.stage.size > 1 else mine
    return Work(*(total // micros[0].context.group.size).tolist())
