"""QK-Clip: shrinks the query and key weights of any MLA head whose logits grew past a threshold."""

import torch
from torch import Tensor

from k3train.config.model import ModelConfig


def row_factors(peak_logit: Tensor, threshold: float, config: ModelConfig) -> dict[str, Tensor]:
    """A factor [rows, 1] for each of MLA's weights that changes. A head's logits shrink by threshold / peak."""
    shrink = (threshold / peak_logit).clamp(max=1)[:, None]
    own = shrink.sqrt().expand(-1, config.key_dim)
    shared = shrink.expand(-1, config.shared_key_dim)  # other heads use these keys too, so the query takes it all
    return {"q_up": torch.cat([own, shared], 1).view(-1, 1), "k_up": own.reshape(-1, 1)}
