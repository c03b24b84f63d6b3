"""Triton functions that several ops share. All take and return fp32."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """One hardware instruction, with a relative error of 2^-11: a quarter of bf16's rounding."""
    if INTERPRETED:
        return 2 * tl.sigmoid(2 * x) - 1
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Half the cost of `tl.sigmoid`. Its error is absolute (2^-12), so use that one where tiny results matter."""
    return 0.5 * tanh(0.5 * x) + 0.5
