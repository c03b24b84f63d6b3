"""Compiles a run's kernels before its first step, on all cores."""

from dataclasses import replace

import torch

from k3train.config.model import ModelConfig
from k3train.model.packing import Packing
from k3train.model.stack import K3
from k3train.model.weights import install
from k3train.ops.grads import attach_sum
from k3train.train.batches import MicroBatch


def compile_ahead(config: ModelConfig, micro: MicroBatch, device: torch.device) -> None:
    """A kernel that this misses, such as one for another row length, is compiled when it is first launched."""
    from k3train.ops.rehearsal import compiling_together

    tokens = micro.columns.shape[1] // micro.context.group.size
    with compiling_together(device):
        rehearse(config, tokens, micro.row if micro.context.group.size == 1 else tokens)


def rehearse(config: ModelConfig, tokens: int, row: int) -> None:
    """A micro-batch on meta tensors, through enough layers to meet each kind."""
    model = K3(replace(config, layers=min(config.layers, config.dense_layers + len(config.pattern))))
    meta, dtypes = torch.device("meta"), {True: torch.float32, False: torch.bfloat16}
    weights = {name: torch.empty(d.shape, dtype=dtypes[d.role.wide], device=meta) for name, d in model.declared.items()}
    install(model, weights, meta, torch.float32)
    for weight in model.parameters():
        attach_sum(weight, torch.empty_like(weight, dtype=torch.float32))
    ids = torch.empty(tokens, dtype=torch.int32, device=meta)
    model(ids, ids, Packing.of(ids, ids.bool(), row, whole_rows=False)).backward()
