"""Where each patch lies. Items, which are images or clips, are packed end to end by frame, then row, then column.

P patches, V visual tokens. A grid is an item's frames, rows and columns, in patches.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from k3train.data.media.pixels import MERGE
from k3train.ops.attention import KeyRanges
from k3train.ops.item_attention import Items
from k3train.ops.precision import widen

BASE = 10_000  # of the frequencies of time and of rotation


class Blend(NamedTuple):
    """Each row of the result is a weighted sum of a few rows of the input."""

    rows: Tensor  # [out, few]
    weights: Tensor  # [out, few]

    def __call__(self, x: Tensor) -> Tensor:
        return embedding_bag(self.rows, widen(x), per_sample_weights=self.weights, mode="sum")


class Patches:
    """The sizes are read on the host and all else is computed on the device, so nothing waits for it."""

    def __init__(self, grids: Tensor, device: torch.device, wide: torch.dtype) -> None:
        """`grids` is [items, 3], on the host."""
        self.grids, self.device, self.wide = grids, device, wide
        index, (_, self.frames, self.rows, self.columns) = self._count(grids.prod(1))
        self.index, self.area = index, self.rows * self.columns
        self.frame, self.row, self.column = index // self.area, index % self.area // self.columns, index % self.columns

    def resizing(self, rows: int, columns: int) -> Blend:
        """From a table [rows * columns] to each patch's place in it, bilinearly."""
        above, down = self._neighbours(self.row, self.rows, rows)
        beside, across = self._neighbours(self.column, self.columns, columns)
        corners = columns * above[:, :, None] + beside[:, None]
        return Blend(corners.flatten(1), (down[:, :, None] * across[:, None]).flatten(1))

    def times(self, width: int) -> Tensor:
        """[P, width]: the sines and cosines of the frame's number, and zeros for a still image."""
        frames = torch.arange(int(self.grids[:, 0].max()), device=self.device)
        angles = frames[:, None] * self._frequencies(width // 2)
        table = torch.cat([angles.new_zeros(1, width), torch.cat([angles.sin(), angles.cos()], 1)])
        return table[self.frame + (self.frames > 1)]

    def turns(self, dim: int) -> Tensor:
        """[P, dim / 2] complex: pairs of channels turn with the column and with the row, alternately."""
        angles = self._frequencies(dim // 4)[:, None] * torch.stack([self.column, self.row], 1)[:, None]
        return torch.polar(torch.ones_like(angles), angles).flatten(1)

    def within_items(self) -> Items:
        return Items(_runs(self.index, self.frames * self.area), self.grids.prod(1).tolist())

    def within_frames(self) -> Items:
        areas = self.grids[:, 1:].prod(1).repeat_interleave(self.grids[:, 0])
        return Items(_runs(self.index % self.area, self.area), areas.tolist())

    def across_frames(self) -> tuple[Tensor, Items]:
        """The patches of clips alone, with those of one place side by side, and their ranges in that order."""
        index, (start, frames, rows, columns) = self._count(self.grids.prod(1) * (self.grids[:, 0] > 1))
        return start + index % frames * rows * columns + index // frames, Items(_runs(index % frames, frames))

    def pooling(self) -> Blend:
        """From the patches to [V * 4]: the mean over frames of each corner of each 2 x 2 cell."""
        index, (start, frames, rows, columns) = self._count(self.grids[:, 1:].prod(1))
        cell, cells_across = index // MERGE**2, columns // MERGE
        row, column = (
            MERGE * (cell // cells_across) + index // MERGE % MERGE,
            MERGE * (cell % cells_across) + index % MERGE,
        )
        frame = torch.arange(int(self.grids[:, 0].max()), device=self.device)[:, None]
        members = start + frame % frames * rows * columns + row * columns + column
        return Blend(members.T.contiguous(), ((frame < frames).to(self.wide) / frames).T.contiguous())

    def _count(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """0, 1, ... up to each item's count, end to end; and for each of those, its item's first patch and grid."""
        sizes, total = self.grids.prod(1), int(counts.sum())
        facts = torch.stack([counts, counts.cumsum(0) - counts, sizes.cumsum(0) - sizes, *self.grids.T])
        facts = facts.to(self.device, non_blocking=True)
        repeated = facts[1:].repeat_interleave(facts[0], 1, output_size=total)
        return torch.arange(total, device=self.device) - repeated[0], repeated[1:]

    def _neighbours(self, index: Tensor, count: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The two entries of a table's axis on either side of each patch's centre, and their weights."""
        centre = ((index.to(self.wide) + 0.5) * size / count - 0.5).clamp(0, size - 1)
        past = centre.frac()
        return torch.stack([centre.floor(), centre.ceil()], 1).long(), torch.stack([1 - past, past], 1)

    def _frequencies(self, count: int) -> Tensor:
        return BASE ** -(torch.arange(count, dtype=self.wide, device=self.device) / count)


def _runs(index: Tensor, size: Tensor) -> KeyRanges:
    """Each patch sees the whole run that it is in, given its index in that run and the run's size."""
    first = torch.arange(len(index), device=index.device) - index
    return KeyRanges(first.int(), (first + size).int())
