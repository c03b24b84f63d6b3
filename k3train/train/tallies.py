"""What the layers count during a step's passes: the routers' choices, the largest logits, and the prediction loss."""

from collections.abc import Sequence

import torch
from torch import Tensor

from k3train.model.mla import Mla
from k3train.model.moe import LatentMoe
from k3train.model.stack import K3
from k3train.parallel.mesh import Mesh


class Tallies:
    def __init__(self, parts: Sequence[K3], mesh: Mesh) -> None:
        self.mesh, modules = mesh, [named for part in parts for named in part.named_modules()]
        self.moes = {name: module for name, module in modules if isinstance(module, LatentMoe)}
        self.mlas = {name: module for name, module in modules if isinstance(module, Mla)}
        prediction = parts[-1].prediction
        self.mtp_loss = prediction.loss if prediction else torch.zeros((), device=mesh.device)

    def clear(self) -> None:
        counts = [count for moe in self.moes.values() for count in (moe.histogram, moe.load)]
        torch._foreach_zero_([self.mtp_loss, *counts, *(mla.peak_logit for mla in self.mlas.values())])

    def histograms(self) -> Tensor:
        """[this rank's layers, experts, bins], over the whole batch."""
        return self.mesh.stage.sum_(torch.stack([moe.histogram for moe in self.moes.values()]))

    def loads(self) -> Tensor:
        """[this rank's layers, experts], over the whole batch."""
        return self.mesh.stage.sum_(torch.stack([moe.load for moe in self.moes.values()]))

    def extremes(self) -> Tensor:
        """Over the whole model: the busiest expert's load over the mean, and the largest logit."""
        extremes = self.mtp_loss.new_zeros(2, dtype=torch.float64)
        if self.moes:
            loads = self.loads().double()
            extremes[0] = (loads.amax(1) / loads.mean(1)).max()
        if self.mlas:
            extremes[1] = torch.stack([mla.peak_logit for mla in self.mlas.values()]).max()
        return self.mesh.world.max_(extremes)
