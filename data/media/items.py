"""A store's items. An item is an image or a clip of up to four frames, and stands in the tokens as

    <|media_begin|>image 640x480<|media_content|><|media_pad|> ... <|media_pad|><|media_end|>

with one placeholder for each 2 x 2 patches of a frame. No row starts or ends inside one.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from k3train.data.arrays import bounds, owners, ranges
from k3train.data.media import pixels
from k3train.data.media.libraries import require_decoder
from k3train.data.media.pixels import MERGE, Grid, Size
from k3train.errors import require

PICTURE = {
    "offset": pa.int64(),
    "files": pa.list_(pa.int64()),
    "is_h264": pa.bool_(),
    "frames": pa.int8(),
    "width": pa.int32(),
    "height": pa.int32(),
}
ITEMS_SCHEMA = pa.schema({"start": pa.int64(), "size": pa.int64(), **PICTURE})


class Markers(NamedTuple):
    """The ids of <|media_begin|>, <|media_content|>, <|media_pad|> and <|media_end|>."""

    begin: int
    content: int
    pad: int
    end: int


class Item(NamedTuple):
    """An image or a clip in a batch."""

    row: int
    start: int
    """Its first placeholder's position in the row."""
    grid: Grid
    decode: Callable[[], np.ndarray]
    """Gives [patches, 3, 14, 14] uint8. It is small, and may be sent to another process."""

    @property
    def patches(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def tokens(self) -> int:
        return placeholders(self.grid)


def placeholders(grid: Grid) -> int:
    return grid[1] * grid[2] // MERGE**2


@dataclass(frozen=True, slots=True)
class Picture:
    """Where an item's pixels are: an image file for each frame, or one H.264 stream, end to end from `offset`."""

    path: str
    modified: int
    offset: int
    files: list[int]
    is_h264: bool
    frames: int
    width: int
    height: int

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def grid(self) -> Grid:
        return pixels.grid_of(self.frames, self.size)

    def read(self) -> list[np.ndarray]:
        """Each frame, as [height, width, 3] uint8."""
        require_decoder(self.is_h264)
        with Path(self.path).open("rb") as file:
            is_same = os.fstat(file.fileno()).st_mtime_ns == self.modified
            require(is_same, f"{self.path} has changed while it was being read: start the run again.")
            file.seek(self.offset)
            files = [file.read(size) for size in self.files]
        if self.is_h264:
            from k3train.data.media.h264 import decode

            return decode(files[0])
        return [pixels.shown(pixels.upright(pixels.open_image(file)), self.size) for file in files]

    def __call__(self) -> np.ndarray:
        return pixels.patches(self.read())


def stamped(path: Path) -> tuple[str, int]:
    return str(path.absolute()), path.stat().st_mtime_ns


def pictures_of(table: pa.Table, rows: np.ndarray, file: tuple[str, int]) -> list[Picture]:
    columns = table.select(list(PICTURE)).take(rows).to_pydict().values()
    return [Picture(*file, *values) for values in zip(*columns, strict=True)]


class Media:
    """The items of a store, in the order of its tokens."""

    def __init__(self, table: pa.Table, path: Path, markers: Markers) -> None:
        self.markers, self._file = markers, stamped(path)
        self._table = table.combine_chunks()  # or else each `take` would
        self.starts, self.sizes = table["start"].to_numpy(), table["size"].to_numpy()
        self.stops = self.starts + self.sizes

    def __len__(self) -> int:
        return len(self.starts)

    def cut_before(self, places: np.ndarray) -> np.ndarray:
        """Each place in the tokens, or the start of the item that a cut there would divide."""
        item = owners(self.starts, places)
        return np.where((item >= 0) & (places < self.stops[item]), self.starts[item], places)

    def chop(self, starts: np.ndarray, sizes: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `arrays.chop`, between items that all fit `limit`. An item belongs to the run that has its last token."""
        starts, stops = self.cut_before(starts), self.cut_before(starts + sizes)
        run, pieces = np.arange(len(starts)), [np.zeros((3, 0), np.int64)]
        while (left := starts < stops).any():
            starts, stops, run = starts[left], stops[left], run[left]
            cuts = self.cut_before(np.minimum(starts + limit, stops))
            assert (cuts > starts).all(), "an item is longer than a row"
            pieces.append(np.stack([starts, cuts - starts, run]))
            starts = cuts
        starts, sizes, run = np.concatenate(pieces, axis=1)
        return starts, sizes, run

    def largest(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The positions that the largest item of each run of tokens takes, or 0."""
        run, items = self._inside(starts, sizes)
        largest = np.zeros(len(starts), np.int64)
        np.maximum.at(largest, run, self.sizes[items])
        return largest

    def items(self, row: int, starts: np.ndarray, sizes: np.ndarray) -> list[Item]:
        """Those of a row that is made of these runs."""
        run, items = self._inside(starts, sizes)
        ends = self.stops[items] - 1 + (bounds(sizes)[:-1] - starts)[run]
        pictures = pictures_of(self._table, items, self._file)
        return [
            Item(row, end - placeholders(p.grid), p.grid, p) for end, p in zip(ends.tolist(), pictures, strict=True)
        ]

    def _inside(self, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The run and the number of each item that starts in one."""
        first = self.starts.searchsorted(starts)
        counts = self.starts.searchsorted(starts + sizes) - first
        return np.repeat(np.arange(len(starts)), counts), ranges(first, counts)


class Text:
    """`tokens[start:stop]` without its items. It has a length and gives slices, as an array does."""

    def __init__(self, tokens: np.ndarray, start: int, stop: int, media: Media) -> None:
        inside = slice(*media.starts.searchsorted([start, stop]))
        self._tokens, self._starts = tokens, np.append(start, media.stops[inside])
        self._edges = bounds(np.append(media.starts[inside], stop) - self._starts)

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, part: slice) -> np.ndarray:
        places = np.arange(*part.indices(len(self)))
        run = owners(self._edges, places)
        return self._tokens[self._starts[run] + places - self._edges[run]]
