"""MoonViT-V2 and its projector: from the patches of packed images and clips to the language model's visual tokens.

P patches, V visual tokens.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn.functional import gelu, pad
from torch.utils.checkpoint import checkpoint

from k3train.config.vision import VisionConfig
from k3train.data.media.pixels import MERGE, PATCH
from k3train.model.patches import Patches
from k3train.model.weights import declarations, matrix, normal, vector
from k3train.ops.attnres import attnres
from k3train.ops.item_attention import Items, item_attention
from k3train.ops.linear import linear
from k3train.ops.norm import rms_norm
from k3train.ops.rotary import rotated

EPS, PROJECTOR_EPS = 2**-23, 1e-5  # the release leaves the tower's at torch's default for fp32

recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class Sight(NamedTuple):
    """What each patch attends to, which is the same in every block."""

    turns: Tensor
    items: Items
    across_frames: tuple[Tensor, Items] | None  # the second pass of divided attention


class Vision(nn.Module):
    """It is built without storage, like the language model, and every rank holds all of it."""

    def __init__(self, config: VisionConfig, text_hidden: int) -> None:
        super().__init__()
        self.tower, self.projector = Tower(config), Projector(MERGE**2 * config.hidden, text_hidden)
        self.declared = {
            name: replace(declared, role=replace(declared.role, everywhere=True))
            for name, declared in declarations(self).items()
        }

    def forward(self, pixels: Tensor, grids: Tensor, lean: bool = False) -> Tensor:
        """[V, text_hidden], for pixels [P, 3, 14, 14] in [-1, 1] and grids [items, 3] on the host.

        `lean` keeps only each block's input for backward.
        """
        patches = Patches(grids, pixels.device, self.tower.gain.dtype)
        x = self.tower(pixels.flatten(1).to(self.tower.patch.dtype), patches, lean)
        return self.projector(patches.pooling()(x).to(x.dtype).view(-1, MERGE**2 * x.shape[1]))


class Tower(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.config = config
        self.patch = matrix(config.hidden, 3 * PATCH**2)
        self.positions = vector(config.table_rows * config.table_columns, config.hidden, init=normal)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.gain = vector(config.hidden)

    def embed(self, pixels: Tensor, patches: Patches) -> tuple[Tensor, Tensor]:
        """The two terms of the first block's input: where each patch lies, and what it shows."""
        config, filler = self.config, (0, -pixels.shape[1] % 8)  # cuBLAS is slow on rows that are not aligned
        places = patches.resizing(config.table_rows, config.table_columns)(self.positions)
        return (places + patches.times(config.hidden)).to(pixels.dtype), pad(pixels, filler) @ pad(self.patch, filler).T

    def forward(self, pixels: Tensor, patches: Patches, lean: bool) -> Tensor:
        config, (x, update) = self.config, self.embed(pixels, patches)
        if config.clips == "joint" or patches.grids[:, 0].max() == 1:
            sight = Sight(patches.turns(config.head_dim), patches.within_items(), None)
        else:
            sight = Sight(patches.turns(config.head_dim), patches.within_frames(), patches.across_frames())
        for block in self.blocks:
            x, update = recomputed(block, x, update, sight) if lean else block(x, update, sight)
        return _add_and_norm(x, update, self.gain)[0]


class Block(nn.Module):
    def __init__(self, config: VisionConfig) -> None:
        super().__init__()
        self.heads, width = config.heads, config.heads * config.head_dim
        self.attention_gain = vector(config.hidden)
        self.qkv = matrix(3 * width, config.hidden, block_rows=config.head_dim, heads=config.heads)
        self.out = matrix(config.hidden, width)
        self.mlp_gain = vector(config.hidden)
        self.up = matrix(config.mlp_width, config.hidden)
        self.down = matrix(config.hidden, config.mlp_width)

    def forward(self, x: Tensor, update: Tensor, sight: Sight) -> tuple[Tensor, Tensor]:
        """The residual stream is x + update, in and out: each norm does the sum before it as it reads."""
        y, x = _add_and_norm(x, update, self.attention_gain)
        update = self._attend(y, sight.turns, sight.items)
        if sight.across_frames:
            order, items = sight.across_frames
            y, _ = _add_and_norm(x[order], update[order], self.attention_gain)
            update = update.index_add(0, order, self._attend(y, sight.turns[order], items))
        y, x = _add_and_norm(x, update, self.mlp_gain)
        return x, linear(gelu(linear(y, self.up), approximate="tanh"), self.down)

    def _attend(self, x: Tensor, turns: Tensor, items: Items) -> Tensor:
        q, k, v = rotated(linear(x, self.qkv).unflatten(1, (3, self.heads, -1)), turns)
        return linear(item_attention(q, k, v, items).flatten(1), self.out)


class Projector(nn.Module):
    def __init__(self, width: int, text_hidden: int) -> None:
        super().__init__()
        self.up, self.down, self.gain = matrix(width, width), matrix(text_hidden, width), vector(text_hidden)

    def forward(self, cells: Tensor) -> Tensor:
        return rms_norm(linear(gelu(linear(cells, self.up)), self.down), self.gain, PROJECTOR_EPS)


def _add_and_norm(x: Tensor, update: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """RMSNorm of the sum, and the sum. That is AttnRes over one source."""
    y, (x,) = attnres((x,), update, (), gain, EPS)
    return y, x
