"""The model, or one pipeline stage of it. It is built without storage; see `weights.install`."""

from torch import Tensor, nn
from torch.nn.functional import embedding

from k3train.config.model import ModelConfig
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.layer import Layer
from k3train.model.packing import Packing
from k3train.model.weights import declarations, table
from k3train.ops.loss import head_loss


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
        self.declared = declarations(self)

    def residuals(self, tokens: Tensor, packing: Packing, sources: tuple[Tensor, ...] = ()) -> Residuals:
        """After these layers, for tokens [T]. A later stage starts from the `sources` of the one before."""
        residuals = Residuals(sources or (embedding(tokens, self.embedding),))
        for layer in self.layers.values():
            residuals = layer(residuals, packing)
        return residuals

    def forward(
        self, tokens: Tensor, labels: Tensor, packing: Packing, sources: tuple[Tensor, ...] = ()
    ) -> Tensor | tuple[Tensor, ...]:
        """The cross-entropy, summed over the labels that are not negative; or the next stage's sources."""
        residuals = self.residuals(tokens, packing, sources)
        if self.span.stop < self.config.layers:
            return residuals.settled()
        return head_loss(self.before_head(residuals)[0], self.head, labels)
