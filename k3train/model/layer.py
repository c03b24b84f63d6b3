"""One decoder layer: a token mixer and a feed-forward network, each behind a mix over depth."""

from torch import nn

from k3train.config.model import ModelConfig
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.kda import Kda
from k3train.model.mla import Mla
from k3train.model.moe import Dense, LatentMoe
from k3train.model.packing import Packing


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.opens_block = config.attnres and index % config.block == 0
        self.before_mixer = DepthMix(config)
        self.mixer = Kda(config) if config.mixers[index] == "K" else Mla(config)
        self.before_ffn = DepthMix(config)
        self.ffn = Dense(config) if index < config.dense_layers else LatentMoe(config)

    def forward(self, residuals: Residuals, packing: Packing) -> Residuals:
        x, sources = self.before_mixer(residuals)
        y = self.mixer(x, packing)
        x, sources = self.before_ffn(Residuals((*sources, y)) if self.opens_block else Residuals(sources, y))
        return Residuals(sources, self.ffn(x, packing))
