"""SiTU and its derivatives as Triton functions on fp32 tiles, for the dense gate and the experts' kernels alike."""

import triton
import triton.language as tl

from k3train.ops.fastmath import sigmoid, tanh


@triton.jit
def situ(gate: tl.tensor, up: tl.tensor, CAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The value, and its slopes along `gate` and `up`. The compiler drops whichever the caller leaves unused."""
    GATE_CAP: tl.constexpr = CAPS[0]
    UP_CAP: tl.constexpr = CAPS[1]
    gate_tanh, up_tanh, opening = tanh(gate * (1 / GATE_CAP)), tanh(up * (1 / UP_CAP)), sigmoid(gate)
    capped_gate, capped_up = GATE_CAP * gate_tanh, UP_CAP * up_tanh
    swish = capped_gate * opening
    swish_slope = opening * (1 - gate_tanh * gate_tanh - swish) + swish
    return swish * capped_up, swish_slope * capped_up, swish * (1 - up_tanh * up_tanh)
