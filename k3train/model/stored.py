"""A model's weights on disk, read a part at a time: the same from a checkpoint as from a released folder."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from k3train.config.model import ModelConfig
from k3train.errors import require


class Piece(NamedTuple):
    """Consecutive elements of one of our tensors, flattened. `read` gives a flat tensor that begins with them."""

    start: int
    size: int
    read: Callable[[], Tensor]


class Stored(NamedTuple):
    config: ModelConfig
    pieces: dict[str, list[Piece]]

    def fill(self, part: Tensor, name: str, start: int = 0) -> None:
        """Fill `part` with the tensor's elements from flat index `start` on. No other piece is read."""
        flat, filled = part.view(-1), 0
        stop = start + len(flat)
        for piece in self.pieces.get(name, ()):
            first, last = max(start, piece.start), min(stop, piece.start + piece.size)
            if first < last:
                flat[first - start : last - start].copy_(piece.read()[first - piece.start : last - piece.start])
                filled += last - first
        require(filled == len(flat), f"The files do not hold the whole of {name}: restore them.")
