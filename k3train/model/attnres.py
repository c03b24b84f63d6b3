"""Block Attention Residuals: each sublayer reads a learned mix of the earlier blocks and the running sum."""

from typing import NamedTuple

from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.model.weights import vector, zeros
from k3train.ops.attnres import attnres


class Residuals(NamedTuple):
    sources: tuple[Tensor, ...]  # the embedding, the closed blocks and the running sum, each [T, hidden]
    update: Tensor | None = None  # a sublayer's output, which the next mix adds to the running sum as it reads it

    def settled(self) -> tuple[Tensor, ...]:
        return self.sources if self.update is None else (*self.sources[:-1], self.sources[-1] + self.update)


class DepthMix(nn.Module):
    """The mix over depth, and the RMSNorm that follows it."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.eps, self.learned = config.eps, config.attnres
        if self.learned:
            self.query = vector(config.hidden, init=zeros)  # so the first mix is a plain average
            self.key_gain = vector(config.hidden)
        self.gain = vector(config.hidden)

    def forward(self, residuals: Residuals) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The sublayer's input, and the sources to go on with."""
        query = (self.query, self.key_gain) if self.learned else ()
        return attnres(residuals.sources, residuals.update, query, self.gain, self.eps)
