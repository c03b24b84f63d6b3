"""SiTU and its derivatives as Triton functions on fp32 tiles, for the dense gate and the experts' kernels alike."""

import triton
import triton.language as tl

from k3train.ops.fastmath import sigmoid, tanh


@triton.jit
def situ(gate: tl.tensor, up: tl.tensor, CAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The value, and its slopes along `gate` and `up`. The compiler drops whichever the caller leaves unused."""
    capped_gate, gate_slope = _capped(gate, CAPS[0])
    capped_up, up_slope = _capped(up, CAPS[1])
    opening = sigmoid(gate)
    swish = capped_gate * opening
    swish_slope = opening * (gate_slope - swish) + swish
    return swish * capped_up, swish_slope * capped_up, swish * up_slope


@triton.jit
def _capped(x: tl.tensor, CAP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and its slope. An infinite cap is none."""
    value, slope = x, 1.0
    if 1 / CAP > 0:
        unit = tanh(x * (1 / CAP))
        value, slope = CAP * unit, 1 - unit * unit
    return value, slope
