"""The size dial: from a width, a model in K3's proportions with its batch, learning rate and token budget."""

import math
from typing import Any

from k3train.errors import require

NOTCH = 32
WIDTHS = (16, *range(NOTCH, 7168 + 1, NOTCH))  # the first suits a sweep on a CPU, and the last is K3 itself
LENGTH = 2048  # of a row, at every width, so that all sizes are scored on the same held-out rows
TOKENS_PER_PARAMETER = 20


def dial(width: int) -> dict[str, Any]:
    """Settings, nested as in a recipe."""
    require(width in WIDTHS, f"width={width} is not on the dial: use 16 or a multiple of {NOTCH}, up to {WIDTHS[-1]}.")
    model = _model(width)
    nominal = 14 * model["layers"] * width**2  # active parameters, roughly; the same for every variant and vocabulary
    batch = max(2 ** round(math.log2(0.8 * nominal ** (2 / 3))), LENGTH)
    return {
        "model": model,
        "optim": {"lr": float(f"{6e-3 * (128 / width) ** 0.5:.2g}"), "warmup": 1 / TOKENS_PER_PARAMETER},
        "curriculum": {"stages": [{"length": LENGTH, "batch": batch, "tokens": TOKENS_PER_PARAMETER * nominal}]},
    }


def _model(width: int) -> dict[str, int]:
    share, head = width / WIDTHS[-1], 128 if width >= 512 else 64 if width >= 96 else 32

    def channels(released: int, least: int = 16) -> int:
        return max(16 * round(released * share / 16), least)

    layers, heads = max(round(93 * share), 4), round(96 * 128 * share / head)
    return {
        "hidden": width,
        "layers": layers,
        "block": max(math.ceil(layers / 8), 2),
        "kda_heads": heads,
        "mla_heads": heads,
        "kda_dim": head,
        "key_dim": head,
        "shared_key_dim": head // 2,
        "value_dim": head,
        "q_rank": channels(1536, least=head),  # a narrower rank would starve even one head
        "kv_rank": channels(512, least=head),
        "dense_width": channels(33_792),
        "latent": channels(3584),
        "expert_width": channels(3072),
        "experts": max(8 * round(896 * share / 8), 8),
        "top_k": max(round(16 * share**0.5), 2),
    }
