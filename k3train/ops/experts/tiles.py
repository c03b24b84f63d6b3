"""How the experts' products are cut into blocks: the tuned tables, and the order of the blocks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from k3train.ops.card import card

TILE = tl.constexpr(128)  # the rows of a block of any product; groups are padded to a multiple
BAND = tl.constexpr(16)  # the blocks that run together lie in this many rows of blocks, and so share operands in L2


class Tiling(NamedTuple):
    """One way to run a product whose blocks are `TILE` by `columns`."""

    columns: int
    step: int  # along the summed axis
    warps: int
    stages: int
    resident: int = 0  # programs that stay on each processor and prefetch their next block; 0 is a program a block
    registers: int | None = None  # a cap that lets several programs share a processor
    least_depth: int = 0  # the shortest sum that it suits

    @property
    def options(self) -> dict[str, int | None]:
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}


# Best first. `activate` computes its columns twice over, for the gate and the up projection. `outer` spends half of its
# stages on the indices that it gathers by.
HOPPER = {
    "activate": [Tiling(128, 64, 8, 4, least_depth=2048), Tiling(128, 64, 8, 4, 1), Tiling(64, 64, 4, 3, 2)],
    "multiply": [
        Tiling(256, 64, 8, 4, least_depth=2048),
        Tiling(256, 64, 8, 4, 1),
        Tiling(128, 64, 4, 3, 2),
        Tiling(64, 64, 4, 4, 2),
    ],
    "activate_backward": [
        Tiling(256, 64, 8, 4, least_depth=2048),
        Tiling(128, 32, 4, 4, registers=168),
        Tiling(64, 32, 4, 3, registers=128),
    ],
    "outer": [Tiling(256, 64, 8, 7), Tiling(128, 64, 4, 5)],
    "outer in fp8": [Tiling(256, 128, 8, 4)],
}
PORTABLE = {
    "activate": [Tiling(64, 32, 8, 3)],
    "multiply": [Tiling(128, 32, 8, 3)],
    "activate_backward": [Tiling(64, 32, 4, 3)],
    "outer": [Tiling(128, 32, 8, 5)],
}


def tiling_for(product: str, device: torch.device, width: int, depth: int = 0, fp8: bool = False) -> Tiling:
    """The first tiling that suits the depth and overhangs the width by at most an eighth, or else the narrowest."""
    choices = (HOPPER if card(device).hopper else PORTABLE)[product]
    tiling = next((t for t in choices if depth >= t.least_depth and -width % t.columns <= width / 8), choices[-1])
    return tiling._replace(step=2 * tiling.step) if fp8 else tiling  # the same bytes a stage


@triton.jit
def block_at(index: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of the index-th of `down` by `ACROSS` blocks."""
    if ACROSS <= 8:  # so narrow that plain row order is as compact
        return index // ACROSS, index % ACROSS
    top, within = index // (BAND * ACROSS) * BAND, index % (BAND * ACROSS)
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height
