"""What a row's earlier tokens leave to its later ones, when it is run in pieces: to train in segments, or to decode."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from k3train.ops.kda import TAPS, StateScan


class Carry(NamedTuple):
    """All that a KDA layer needs of the past, however long that is."""

    state: Tensor | StateScan | None  # [heads, dim, dim]
    halo: Tensor | None  # [TAPS - 1, 3 * heads * dim]: the convolution's last inputs


@dataclass
class Cache:
    attend: Callable[..., Tensor]  # in place of `Mla.attend`: (layer, q, kv, packing) -> [T, heads, value_dim]
    carries: dict[nn.Module, Carry] = field(default_factory=dict)

    def carry(self, layer: nn.Module, state: Tensor, halo: Tensor | None, qkv: Tensor) -> None:
        """Note a piece's outgoing state, and its last inputs. A very short piece's reach back into its own halo."""
        halo = qkv.new_zeros(TAPS - 1, qkv.shape[1]) if halo is None else halo
        self.carries[layer] = Carry(state, torch.cat([halo[len(qkv) :], qkv[1 - TAPS :]]))
