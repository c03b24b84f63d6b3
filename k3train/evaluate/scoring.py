"""Each token's loss, and whether the model would have chosen it, for rows of any length."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3train.activations import activation_policy
from k3train.config.activations import SEGMENT
from k3train.config.recipe import RunConfig
from k3train.data import Batch
from k3train.evaluate.trained import Trained
from k3train.ops.loss import CPU_LOGITS, GPU_LOGITS, cross_entropy_
from k3train.parallel.mesh import Mesh
from k3train.train.batches import Reader, micro_batches
from k3train.train.encoder import encoded

CPU_SEGMENT = 4096  # tokens at a time; more are slower there, since each large tensor is paged in afresh


class Scored(NamedTuple):
    rows: range
    batch: Batch
    losses: np.ndarray  # [rows, length], in nats; 0 where there is no label
    correct: np.ndarray  # [rows, length]: whether the label is the likeliest token


def scored(trained: Trained, read: Reader, count: int, length: int) -> Iterator[Scored]:
    """The first `count` rows of `read`, a micro-batch at a time."""
    together = max(_segment(trained) // length, 1)
    for start in range(0, count, together):
        batch = read(rows := range(start, min(start + together, count)))
        losses, correct = _score(trained, batch)
        yield Scored(rows, batch, *(x.view(-1, length).cpu().numpy() for x in (losses.double(), correct)))


def _segment(trained: Trained) -> int:
    return CPU_SEGMENT if trained.device.type == "cpu" else SEGMENT


@torch.no_grad()
def _score(trained: Trained, batch: Batch) -> tuple[Tensor, Tensor]:
    model, mesh, rows = trained.model, Mesh.alone(trained.device), len(batch.tokens)
    (micro,) = micro_batches(lambda _: batch, rows, rows, mesh, cp=1)
    tokens, labels, packing = micro.arguments(micro.columns.to(mesh.device))
    policy = f"segment:{_segment(trained)}" if len(tokens) > _segment(trained) else "keep"
    with encoded(trained.vision, [micro], mesh, RunConfig()) as (visual,), activation_policy([model], policy):
        features = model.before_head(model.residuals(tokens, packing, visual))[0]
    chunk = max((CPU_LOGITS if features.is_cpu else GPU_LOGITS) // len(model.head), 1)
    losses, correct = [], []
    for x, wanted in zip(features.split(chunk), labels.split(chunk), strict=True):
        logits = x @ model.head.T
        correct.append(logits.argmax(1) == wanted)
        losses.append(cross_entropy_(logits, wanted)[0])
    return torch.cat(losses), torch.cat(correct)
