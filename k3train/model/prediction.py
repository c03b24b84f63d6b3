"""Multi-token prediction, after DeepSeek-V3: one more layer, which predicts the token after next.

At each position it joins that token's embedding to the model's features from the position before, so it has the
model's own labels, and reaches back over a shard's edge as KDA's convolution does.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.layer import Layer
from k3train.model.packing import Packing
from k3train.model.weights import matrix, vector
from k3train.ops.linear import linear
from k3train.ops.loss import head_loss
from k3train.ops.norm import rms_norm


class Prediction(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        plain = replace(config, attnres=False, mtp=False)
        self.eps, self.weight = config.eps, 1.0
        self.embedding_gain, self.features_gain = vector(config.hidden), vector(config.hidden)
        self.merge = matrix(config.hidden, 2 * config.hidden)
        self.layer = Layer(plain, config.layers - 1)
        self.before_head = DepthMix(plain)
        self.loss: Tensor = nn.Buffer(torch.empty((), device="meta"), persistent=False)  # summed over this step

    def forward(self, embedded: Tensor, features: Tensor, head: Tensor, labels: Tensor, packing: Packing) -> Tensor:
        """Zero, with the gradient of the weighted loss, so that adding it leaves the next-token loss to be read."""
        continues = packing.first != torch.arange(len(labels), device=labels.device)  # its document
        halo = packing.context.halo(features, 1)
        before = features.roll(1, 0) if halo is None else torch.cat([halo, features[:-1]])
        before = rms_norm(before, self.features_gain, self.eps).where(continues[:, None], 0)
        merged = linear(torch.cat([rms_norm(embedded, self.embedding_gain, self.eps), before], 1), self.merge)
        x, _ = self.before_head(self.layer(Residuals((merged,)), packing))
        loss = head_loss(x, head, labels.where(continues, -1))
        self.loss += loss.detach()
        return self.weight * (loss - loss.detach())
