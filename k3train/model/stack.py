"""The whole model: embedding, decoder layers and head. It is built without storage; see `weights.install`."""

from torch import Tensor, nn
from torch.nn.functional import embedding

from k3train.config.model import ModelConfig
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.kda import Kda
from k3train.model.mla import Mla
from k3train.model.moe import Dense, LatentMoe
from k3train.model.packing import Packing
from k3train.model.weights import declarations, table
from k3train.ops.loss import head_loss


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.opens_block = index % config.block == 0
        self.before_mixer = DepthMix(config)
        self.mixer = Kda(config) if config.mixers[index] == "K" else Mla(config)
        self.before_ffn = DepthMix(config)
        self.ffn = Dense(config) if index < config.dense_layers else LatentMoe(config)

    def forward(self, residuals: Residuals, packing: Packing) -> Residuals:
        x, sources = self.before_mixer(residuals)
        y = self.mixer(x, packing)
        x, sources = self.before_ffn(Residuals((*sources, y)) if self.opens_block else Residuals(sources, y))
        return Residuals(sources, self.ffn(x, packing))


class K3(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = table(config.vocab, config.hidden)
        self.layers = nn.ModuleList(Layer(config, index) for index in range(config.layers))
        self.before_head = DepthMix(config)
        self.head = table(config.vocab, config.hidden)
        self.declared = declarations(self)

    def features(self, tokens: Tensor, packing: Packing) -> Tensor:
        """What the head reads: [T, hidden] for tokens [T]."""
        residuals = Residuals((embedding(tokens, self.embedding),))
        for layer in self.layers:
            residuals = layer(residuals, packing)
        return self.before_head(residuals)[0]

    def forward(self, tokens: Tensor, labels: Tensor, packing: Packing) -> Tensor:
        """The cross-entropy, summed over the labels that are not negative."""
        return head_loss(self.features(tokens, packing), self.head, labels)
