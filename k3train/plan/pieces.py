"""The model as a row of pieces. Layers of one kind are one piece, so whatever is measured of it is measured once."""

from dataclasses import dataclass, field
from functools import cached_property

from k3train.config.model import ModelConfig
from k3train.model.counts import Counts, count_head, count_layer, count_mtp
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.model.weights import Declared


@dataclass(frozen=True)
class Piece:
    kind: str  # embedding, layer, head (with the prediction layer) or tower
    index: int  # the last layer of its kind, which mixes the most sources
    of: str  # the config as text, which makes a piece a key
    config: ModelConfig = field(compare=False)

    @classmethod
    def at(cls, kind: str, index: int, config: ModelConfig) -> "Piece":
        return cls(kind, index, repr(config), config)

    @cached_property
    def mixer(self) -> str | None:
        has_one = self.kind == "layer" or (self.kind == "head" and self.config.mtp)
        return self.config.mixers[self.index] if has_one else None

    @cached_property
    def routes(self) -> bool:
        return any(parameter.role.routed for parameter in self.declared)

    @cached_property
    def counts(self) -> Counts:
        if self.kind == "layer":
            return count_layer(self.config, self.index)
        return count_head(self.config) + count_mtp(self.config) if self.kind == "head" else Counts()

    @cached_property
    def declared(self) -> list[Declared]:
        if self.kind == "tower":
            return list(Vision(self.config.vision, self.config.hidden).declared.values())
        declared = K3(self.config, range(self.index, self.index + 1)).declared
        kinds = {"embedding": "embedding", "layers": "layer"}
        return [d for name, d in declared.items() if kinds.get(name.split(".")[0], "head") == self.kind]


def pieces_of(config: ModelConfig) -> list[list[Piece]]:
    """For each layer. The embedding comes with the first, and the head with the last."""
    kinds = [(mixer, index < config.dense_layers) for index, mixer in enumerate(config.mixers)]
    pieces = {kind: Piece.at("layer", index, config) for index, kind in enumerate(kinds)}
    layers = [[pieces[kind]] for kind in kinds]
    layers[0].insert(0, Piece.at("embedding", 0, config))
    layers[-1].append(Piece.at("head", config.layers - 1, config))
    return layers
