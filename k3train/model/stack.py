"""The model, or one pipeline stage of it. It is built without storage; see `weights.install`."""

from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from k3train.config.model import ModelConfig
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.layer import Layer
from k3train.model.packing import Packing
from k3train.model.prediction import Prediction
from k3train.model.weights import declarations, table
from k3train.ops.loss import head_loss

VISUAL = -1  # in place of a token: this position takes the next visual token


class K3(nn.Module):
    def __init__(self, config: ModelConfig, span: range | None = None) -> None:
        """`span` picks the layers. The embedding comes with the first, and the head with the last."""
        super().__init__()
        self.config, self.span = config, span or range(config.layers)
        if self.span.start == 0:
            self.embedding = table(config.vocab, config.hidden)
        self.layers = nn.ModuleDict({str(index): Layer(config, index) for index in self.span})
        if self.span.stop == config.layers:
            self.before_head = DepthMix(config)
            self.head = table(config.vocab, config.hidden)
        self.prediction = Prediction(config) if config.mtp and self.span.stop == config.layers else None
        self.declared = declarations(self)

    def embed(self, tokens: Tensor, visual: Tensor | None) -> Tensor:
        """`visual` [at least V, hidden] fills the V positions that are VISUAL, in order. No shape depends on V."""
        if visual is None:
            return embedding(tokens, self.embedding)
        seen = tokens == VISUAL
        pictures = embedding(seen.cumsum(0) * seen, pad(visual, (0, 0, 1, 0)), padding_idx=0)
        return pictures.where(seen[:, None], embedding(tokens.clamp(min=0), self.embedding))

    def residuals(
        self, tokens: Tensor, packing: Packing, visual: Tensor | None = None, sources: tuple[Tensor, ...] = ()
    ) -> Residuals:
        """After these layers, for tokens [T]. A later stage starts from the `sources` of the one before."""
        residuals = Residuals(sources or (self.embed(tokens, visual),))
        for layer in self.layers.values():
            residuals = layer(residuals, packing)
        return residuals

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor,
        packing: Packing,
        visual: Tensor | None = None,
        sources: tuple[Tensor, ...] = (),
    ) -> Tensor | tuple[Tensor, ...]:
        """The cross-entropy, summed over the labels that are not negative; or the next stage's sources."""
        residuals = self.residuals(tokens, packing, visual, sources)
        if self.span.stop < self.config.layers:
            return residuals.settled()
        features, (embedded, *_) = self.before_head(residuals)
        loss = head_loss(features, self.head, labels)
        if self.prediction and self.training:
            return loss + self.prediction(embedded, features, self.head, labels, packing)
        return loss
