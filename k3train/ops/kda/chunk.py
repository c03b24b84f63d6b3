"""What the KDA kernels share about a chunk of 64 tokens: its documents, its decays and its number formats.

Decays. A chunk is two tiles of 32 tokens. With G the log-decay summed from a tile's start and m half of the tile's
total, exp(G_i - G_j) is rise_i / rise_j inside a tile, where rise = exp(G - m). The gate's floor keeps that within
exp(+-80), so decayed products are plain matmuls. Every other decay is `rise` or its reciprocal times the two tiles'
half decays exp(m), called `early` and `late`.

Formats. Operands that hold `rise` need bf16's range (RANGED). All others are fp16 (HALF), whose three further bits
keep runs of a repeated token accurate: queries and keys are unit vectors, and gradients are measured in a unit near
each head's largest. Values and states are not scaled, so they must stay well below fp16's limit of 65,504. In the
interpreter both formats are fp32.

Layout. Blocks are held as [channels, tokens] and pairs as [writer j, reader i]. Sums over tokens then stay inside a
warp, and a result in registers is the left operand of the next matmul.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.card import card
from k3train.ops.fastmath import INTERPRETED
from k3train.ops.kda import reference

CHUNK = tl.constexpr(64)
TILE = tl.constexpr(32)
LOG2_E = tl.constexpr(math.log2(math.e))
GATE_FLOOR = tl.constexpr(reference.GATE_FLOOR)
MOST_CHANNELS = 64  # of keys or values that a program holds at once


class Inputs(NamedTuple):
    """What both passes read. T tokens, H heads, D channels a head."""

    qkv: Tensor  # [T, 3*H*D]
    halo: Tensor | None  # [TAPS - 1, 3*H*D]
    decay: Tensor  # [T, H*D]
    beta: Tensor  # [T, H], with any stride between rows
    gate: Tensor  # [T, H*D]
    taps: Tensor  # [TAPS, 3*H*D] fp32
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H*D]
    gain: Tensor  # [D]
    first: Tensor  # [T]: where each token's document starts
    last: Tensor  # [T]: one past where it ends

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Heads, chunks and channels a head."""
        return len(self.a_log), -(-len(self.qkv) // CHUNK.value), len(self.gain)

    def empty(self, *shape: int) -> Tensor:
        """A tensor of operands."""
        return self.qkv.new_empty(shape, dtype=torch.float16 if self.qkv.dtype == torch.bfloat16 else self.qkv.dtype)


def warps(device: torch.device) -> int:
    """For kernels that multiply matrices. Before Hopper, both operands pass through registers."""
    return 4 if card(device).hopper else 8


def blocks(x: Tensor, rows: int = CHUNK.value, columns: int | None = None) -> TensorDescriptor:
    """`x` as one matrix of its last axis, read and written in blocks: by default, a chunk of whole rows."""
    width = x.shape[-1]
    return TensorDescriptor(x, [x.numel() // width, width], [width, 1], [rows, columns or width])


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Marked impure, since computing it twice costs less than the registers that would keep it."""
    if INTERPRETED:
        return 1 / x
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=False, pack=1)


@triton.jit
def logistic(x: tl.tensor) -> tl.tensor:
    """A sigmoid that keeps its relative accuracy near zero."""
    return reciprocal(1 + tl.exp2(x * -LOG2_E))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x.to(dtype)`, two to a register. Left alone, the compiler unpacks them to move selects after the rounding."""
    if dtype == tl.float16:
        x = tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.float16, True, 2)
    elif dtype == tl.bfloat16:
        x = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,f,f", [x], tl.bfloat16, True, 2)
    return x


@triton.jit
def documents(first: tl.tensor, last: tl.tensor, start: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, ...]:
    """Counted from the chunk's start: `ends`, where each token's document ends; `heirs`, where the tokens that see the
    incoming state end; `survivors`, where those that reach the outgoing state begin (negative if no document starts).
    """
    token = start + tl.arange(0, CHUNK)
    ends = tl.load(last + token, token < tokens, other=start + CHUNK) - start
    heirs = tl.where(tl.load(first + start) < start, tl.load(last + start) - start, 0)
    return ends, heirs, tl.load(first + tl.minimum(start + CHUNK, tokens) - 1) - start


@triton.jit
def paired(pairs: tl.tensor, ends: tl.tensor, STRICT: tl.constexpr) -> tl.tensor:
    """Keeps the pairs in one document whose reader comes after the writer or, unless STRICT, is the writer."""
    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where((i > j if STRICT else i >= j) & (i < ends[:, None]), pairs, 0.0)


@triton.jit
def scale_tile(x: tl.tensor, tile: tl.constexpr, factor: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, CHUNK)[None, :] // TILE == tile, x * factor, x)


@triton.jit
def centring(dtype: tl.constexpr) -> tl.tensor:
    """The matrix that takes log-decays to G - m."""
    j, i = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(j // TILE == i // TILE, tl.where(j <= i, 0.5, -0.5), 0.0).to(dtype)


@triton.jit
def closure(decay: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How far each gate is closed, from 0 to 1, and its logit times -LOG2_E. `decay` is [tokens, channels]."""
    exponent = decay.T.to(tl.float32) * (rate * -LOG2_E) + bias.to(tl.float32)[:, None] * (rate * -LOG2_E)
    return reciprocal(1 + tl.exp2(exponent)), exponent


@triton.jit
def decays(closed: tl.tensor, count: tl.tensor, centre: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`rise` [channels, tokens], and `early` and `late` [channels, 1]. Only the first `count` tokens decay."""
    token = tl.arange(0, CHUNK)[None, :]
    rise = tl.exp2(tl.dot(narrow(closed * tl.where(token < count, GATE_FLOOR * LOG2_E, 0.0), centre.dtype), centre))
    early = tl.sum(tl.where(token == TILE - 1, rise, -0.0), 1, keep_dims=True)  # adding -0.0 compiles to nothing
    late = tl.sum(tl.where(token == CHUNK - 1, rise, -0.0), 1, keep_dims=True)
    return rise, early, late


@triton.jit
def gradient_unit(peak: tl.tensor) -> tl.tensor:
    """The power of two at or below a head's largest gradient."""
    exponent = tl.maximum(tl.load(peak), 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True)
