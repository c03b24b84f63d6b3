"""Compiles a run's kernels before its first step, on all cores."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import torch

from k3train.config.model import ModelConfig
from k3train.data.media.pixels import PATCH
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.optim.muon import orthogonalise_
from k3train.plan.meta import META, meta_batch, on_meta
from k3train.plan.passes import Pass

ROW = Pass(8192, 8192)  # kernels serve any number of tokens, and a long row alone also meets those that chain its scan


@contextmanager
def compiling_meanwhile(config: ModelConfig, device: torch.device) -> Iterator[None]:
    """For work that calls no op, such as preparing data: a rehearsal diverts the launches of every thread."""
    with ThreadPoolExecutor(1) as thread:
        compiled = thread.submit(compile_ahead, config, device)
        yield
    compiled.result()


def compile_ahead(config: ModelConfig, device: torch.device) -> None:
    """A kernel that this misses, such as one for quantised experts, is compiled when it is first launched."""
    from k3train.ops.rehearsal import compiling_together

    with torch.cuda.device(device), compiling_together(device):
        rehearse(config)


def rehearse(config: ModelConfig) -> None:
    """A micro-batch on meta tensors, through enough layers to meet each kind, and Muon's products."""
    on_meta(model := K3(replace(config, layers=min(config.layers, config.dense_layers + len(config.pattern)))), ROW)
    ids, packing = meta_batch(ROW)
    model(ids, ids, packing).backward()
    for block in {declared.role.block for declared in model.declared.values() if declared.role.block}:
        orthogonalise_(torch.empty(1, *block, dtype=torch.bfloat16, device=META))
    if config.vision.layers:
        on_meta(tower := Vision(replace(config.vision, layers=1), config.hidden), ROW)
        tower(torch.empty(16, 3, PATCH, PATCH, device=META), torch.tensor([[1, 4, 4]])).sum().backward()
