"""Compiles a run's kernels before its first step, on all cores."""

from dataclasses import replace

import torch

from k3train.config.model import ModelConfig
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.plan.meta import META, meta_batch, on_meta
from k3train.plan.passes import Pass
from k3train.train.batches import MicroBatch


def compile_ahead(config: ModelConfig, micro: MicroBatch, device: torch.device) -> None:
    """A kernel that this misses, such as one for another row length, is compiled when it is first launched."""
    from k3train.ops.rehearsal import compiling_together

    tokens = micro.columns.shape[1] // micro.context.group.size
    with compiling_together(device):
        rehearse(config, tokens, micro.row if micro.context.group.size == 1 else tokens)


def rehearse(config: ModelConfig, tokens: int, row: int) -> None:
    """A micro-batch on meta tensors, through enough layers to meet each kind."""
    work = Pass(tokens, row)
    on_meta(model := K3(replace(config, layers=min(config.layers, config.dense_layers + len(config.pattern)))), work)
    ids, packing = meta_batch(work)
    model(ids, ids, packing).backward()
    if config.vision.layers:
        on_meta(tower := Vision(replace(config.vision, layers=1), config.hidden), work)
        tower(torch.empty(16, 3, 14, 14, device=META), torch.tensor([[1, 4, 4]])).sum().backward()
