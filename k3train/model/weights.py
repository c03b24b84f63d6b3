"""Declares parameters: how each starts, and how it is updated."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

Init = Callable[[Tensor, float], Tensor]  # uniform draws and model.init_std -> initial values


def normal(uniform: Tensor, std: float) -> Tensor:
    return std * torch.special.ndtri(uniform)


def ones(uniform: Tensor, std: float) -> Tensor:
    return torch.ones_like(uniform)


def zeros(uniform: Tensor, std: float) -> Tensor:
    return torch.zeros_like(uniform)


def time_step(uniform: Tensor, std: float) -> Tensor:
    """The inverse softplus of a step that is log-uniform in [0.001, 0.1]."""
    return (0.001 * (uniform * math.log(100)).exp()).expm1().log()


@dataclass(frozen=True)
class Role:
    block: tuple[int, int] | None  # the shape that Muon orthogonalises whole; None leaves the parameter to AdamW
    decay: bool
    wide: bool  # used in fp32 whatever the compute dtype
    routed: bool = False  # a stack of experts
    everywhere: bool = False  # whole on every rank of every pipeline stage, as the vision tower is


@dataclass(frozen=True)
class Declared:
    shape: torch.Size
    role: Role
    init: Init
    heads: int = 1  # the blocks that make up one projection

    def role_without_heads(self) -> Role:
        block = self.role.block
        return replace(self.role, block=block and (self.heads * block[0], block[1]))


def matrix(*shape: int, block_rows: int | None = None, heads: int = 1) -> nn.Parameter:
    """A weight for Muon, which takes `block_rows` rows at a time (a head, an expert's matrix), or else all."""
    block = block_rows or shape[-2], shape[-1]
    return _declare(shape, Role(block, decay=True, wide=False, routed=len(shape) == 3), normal, heads)


def table(*shape: int) -> nn.Parameter:
    """A weight with a row for each token of the vocabulary."""
    return _declare(shape, Role(None, decay=True, wide=False), normal)


def vector(*shape: int, init: Init = ones, decay: bool = True) -> nn.Parameter:
    return _declare(shape, Role(None, decay, wide=True), init)


def _declare(shape: tuple[int, ...], role: Role, init: Init, heads: int = 1) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(shape, device="meta"))
    parameter.__dict__["declared"] = Declared(parameter.shape, role, init, heads)
    return parameter


def declarations(model: nn.Module) -> dict[str, Declared]:
    """Read them while the model is new: whatever gives it storage replaces its parameters."""
    return {name: parameter.__dict__["declared"] for name, parameter in model.named_parameters()}


def initialise(part: Tensor, start: int, name: str, init: Init, std: float, seed: int) -> None:
    """Fill `part` with the parameter's elements from flat index `start` on.

    Each value is a hash (SplitMix64) of the seed, the name and the index, so it is the same on any device and in any
    shard, and nothing but the shard is ever drawn.
    """
    key = int.from_bytes(hashlib.blake2b(f"{seed} {name}".encode(), digest_size=8).digest(), signed=True)
    for piece in part.view(-1).split(1 << 24):
        bits = torch.arange(start, start + len(piece), device=part.device) * (0x9E3779B97F4A7C15 - 2**64) + key
        bits = (bits ^ _shift(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
        bits = (bits ^ _shift(bits, 27)) * (0x94D049BB133111EB - 2**64)
        piece.copy_(init((_shift(bits, 41).to(part.dtype) + 0.5) / 2**23, std))
        start += len(piece)


def _shift(bits: Tensor, by: int) -> Tensor:
    """An unsigned right shift of int64."""
    return (bits >> by) & ((1 << (64 - by)) - 1)


def install(model: nn.Module, weights: dict[str, Tensor], device: torch.device, wide: torch.dtype) -> None:
    """Give a new model its storage: these weights, uncopied, and zeroed buffers."""
    for name, buffer in list(model.named_buffers()):
        dtype = wide if buffer.is_floating_point() else buffer.dtype
        _replace(model, name, torch.zeros(buffer.shape, dtype=dtype, device=device))
    for name, weight in weights.items():
        _replace(model, name, nn.Parameter(weight))


def _replace(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
