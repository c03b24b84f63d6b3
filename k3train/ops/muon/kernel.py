"""Muon's elementwise passes, each as one Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK = tl.constexpr(2048)


def advance(direction: Tensor, momentum: Tensor, grad: Tensor, scale: Tensor, beta: float, nesterov: bool) -> None:
    _advance[(triton.cdiv(len(grad), BLOCK),)](direction, momentum, grad, scale, beta, len(grad), nesterov)


def descend(update: Tensor, master: Tensor, weight: Tensor, lr: Tensor, gain: float, decay: float) -> None:
    _descend[(triton.cdiv(len(master), BLOCK),)](weight, master, update, lr, gain, decay, len(master))


@triton.jit
def _advance(
    direction: tl.tensor, momentum: tl.tensor, grad: tl.tensor, scale: tl.tensor, beta: float, size: int,
    NESTEROV: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(scale) * tl.load(grad + i, i < size)
    m = beta * tl.load(momentum + i, i < size) + g
    tl.store(momentum + i, m, i < size)
    tl.store(direction + i, g + beta * m if NESTEROV else m, i < size)


@triton.jit
def _descend(
    weight: tl.tensor, master: tl.tensor, update: tl.tensor, lr: tl.tensor, gain: float, decay: float, size: int
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    w = tl.load(master + i, i < size)
    w -= tl.load(lr) * (gain * tl.load(update + i, i < size).to(tl.float32) + decay * w)
    tl.store(master + i, w, i < size)
    tl.store(weight + i, w, i < size)
