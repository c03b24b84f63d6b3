"""MXFP4, in which the release stores its routed experts: 4-bit codes, and a power-of-two scale for each 32 columns."""

import torch
from torch import Tensor

from k3train.ops.mx.reference import FP4, GROUP, quantise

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
    elements, scales = quantise(weight, FP4)
    codes = (
        torch.bucketize(elements.abs(), torch.tensor(MAGNITUDES)).byte() | (weight < 0).view_as(elements).byte() << 3
    )
    return (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1), scales[..., 0].to(torch.float8_e8m0fnu).view(
        torch.uint8
    )


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    """fp32 [out, in] from uint8 [out, in / 2], the even column in the low nibble, and uint8 [out, in / 32]."""
    magnitudes = torch.tensor(MAGNITUDES, device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, GROUP)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()]
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(1)
