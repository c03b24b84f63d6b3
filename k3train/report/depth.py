"""Where each sublayer reads from: AttnRes's weights over depth, averaged over held-out text.

They are measured from a checkpoint on the CPU, so that training pays nothing for them.
"""

from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.config.recipe import RunConfig
from k3train.config.trained import TrainedConfig, TrainedRun
from k3train.data import held_out_batch, held_out_rows
from k3train.errors import require
from k3train.evaluate.trained import Trained
from k3train.model.attnres import DepthMix, Residuals
from k3train.model.counts import count
from k3train.model.packing import Packing
from k3train.model.stack import K3
from k3train.ops.norm.reference import rms_norm
from k3train.parallel.mesh import Mesh
from k3train.report.config import ReportConfig
from k3train.train.batches import micro_batches
from k3train.train.checkpoint import open_checkpoint
from k3train.train.encoder import encoded
from k3train.train.saved_weights import saved_config

TOKENS, LONGEST_ROW = 2048, 256
MOST_PARAMETERS = 2_000_000_000


class Depth(NamedTuple):
    step: int
    tokens: int
    readers: list[str]  # the sublayers in order, then the head
    weights: np.ndarray  # [readers, the embedding and each block]; nan for a block that has not begun


def measure(config: ReportConfig) -> Depth:
    """Raises a UserError that says why, where there is nothing to measure."""
    shape = saved_config(open_checkpoint(Path(config.run.dir).expanduser(), readers=None))
    require(shape.attnres, "This model has plain residuals.")
    size = count(shape).parameters
    require(config.depth or size <= MOST_PARAMETERS, f"It takes {4e-9 * size:,.0f} GB of memory: add depth=true.")
    trained = Trained(TrainedConfig(TrainedRun(config.run.dir, "cpu"), store=config.store))
    assert trained.checkpoint and trained.store and trained.longest_row
    require(trained.store.held_out_tokens, "The run's token store has no held-out text.")
    text = trained.store, min(trained.longest_row, LONGEST_ROW), TOKENS
    rows, mesh = held_out_rows(*text), Mesh.alone(trained.device)
    (micro,) = micro_batches(partial(held_out_batch, *text), rows, rows, mesh, 1)
    tokens, _, packing = micro.arguments(micro.columns)
    names = [
        f"{index + 1} {kind}"
        for index, mixer in enumerate(shape.mixers)
        for kind in ("KDA" if mixer == "K" else "MLA", "FFN" if index < shape.dense_layers else "MoE")
    ]
    with torch.no_grad(), encoded(trained.vision, [micro], mesh, RunConfig()) as (visual,):
        weights = mean_weights(trained.model, tokens, packing, visual)
    return Depth(trained.checkpoint.step, int(packing.real.sum()), [*names, "head"], weights)


@torch.no_grad()
def mean_weights(model: K3, tokens: Tensor, packing: Packing, visual: Tensor | None = None) -> np.ndarray:
    found = []

    def record(mix: DepthMix, arguments: tuple[Residuals]) -> None:
        keys = [rms_norm(source, mix.key_gain, mix.eps) for source in arguments[0].settled()]
        found.append((torch.stack(keys, 1) @ mix.query).softmax(1)[packing.real].mean(0))

    hooks = [module.register_forward_pre_hook(record) for module in model.modules() if isinstance(module, DepthMix)]
    model.before_head(model.residuals(tokens, packing, visual))
    for hook in hooks:
        hook.remove()
    return torch.nn.utils.rnn.pad_sequence(found, batch_first=True, padding_value=np.nan).numpy()
