"""MXFP4, in which the release stores its routed experts: 4-bit codes, and a power-of-two scale for each 32 columns."""

from itertools import pairwise

import torch
from torch import Tensor

GROUP = 32
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # bits 0-2 of a code; bit 3 is its sign

FORMAT = "mxfp4-pack-quantized"
_WEIGHTS = {
    "num_bits": 4, "type": "float", "strategy": "group", "group_size": GROUP, "symmetric": True, "dynamic": False,
    "observer": "minmax", "observer_kwargs": {}, "scale_dtype": "torch.uint8",
    "actorder": None, "block_structure": None, "zp_dtype": None,
}  # fmt: skip
_UNPACKED = (
    "self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head", "vision_tower", "mm_projector",
    "routed_expert_(down|up)_proj", "_res_proj",  # the release leaves these two in bf16 too, but does not list them
)  # fmt: skip
QUANTIZATION_CONFIG = {
    "quant_method": "compressed-tensors",
    "format": FORMAT,
    "quantization_status": "compressed",
    "kv_cache_scheme": None,
    "global_compression_ratio": None,
    "config_groups": {
        "group_0": {
            "format": FORMAT,
            "targets": ["Linear"],
            "weights": _WEIGHTS,
            "input_activations": None,
            "output_activations": None,
        }
    },
    "ignore": [f"re:.*{pattern}.*" for pattern in _UNPACKED],
}


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of a matrix [out, in], as compressed-tensors chooses them."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    magnitudes = groups.abs()
    # An fp32 exponent has the scale's bias. A quarter added to the mantissa carries into it from 1.75 on.
    scales = (((magnitudes.amax(-1).view(torch.int32) + (1 << 21)) >> 23) - 2).clamp(min=0).to(torch.uint8)
    magnitudes /= scales.view(torch.float8_e8m0fnu).float()[..., None]
    codes = (groups < 0).to(torch.uint8) << 3
    for code, (below, above) in enumerate(pairwise(MAGNITUDES)):
        middle = (below + above) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle  # a tie goes to the even code
    return (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1), scales


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """fp32 [out, in] from uint8 [out, in / 2], the even column in the low nibble, and uint8 [out, in / 32]."""
    magnitudes = torch.tensor(MAGNITUDES, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, GROUP)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1)
