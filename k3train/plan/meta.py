"""Runs the model's kernel path on meta tensors, as a rank of a layout would, and counts what it allocates."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from k3train.activations import activation_policy
from k3train.model.moe import RoutedExperts
from k3train.model.packing import Packing
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.model.weights import install
from k3train.ops import grads
from k3train.ops.branches import MOST_PENDING
from k3train.ops.experts import Rounding
from k3train.parallel.context import Context
from k3train.parallel.group import Group
from k3train.plan.live import LiveBytes
from k3train.plan.passes import Pass

META = torch.device("meta")


def on_meta(model: K3 | Vision, work: Pass) -> None:
    """Give a new model bf16 weights, and the gradient sums that the engine would."""
    dtypes = {True: torch.float32, False: torch.bfloat16}
    weights = {name: torch.empty(d.shape, dtype=dtypes[d.role.wide], device=META) for name, d in model.declared.items()}
    install(model, weights, META, torch.float32)
    for name, d in model.declared.items():
        if d.role.wide or d.role.routed or not work.sharded:  # sharded experts' gradients are counted elsewhere
            grads.attach_sum(model.get_parameter(name), torch.empty(d.shape, device=META))
    for module in model.modules():
        if isinstance(module, RoutedExperts):
            module.rounding = Rounding(weights=work.quantised, inputs=work.quantised)


def meta_batch(work: Pass) -> tuple[Tensor, Packing]:
    """The first context rank's tokens, and their packing."""
    ids, context = torch.empty(work.tokens * work.cp, dtype=torch.int32, device=META), Context(Group(size=work.cp))
    return context.shard(ids), Packing.of(ids, ids.bool(), work.row, False, context)


@contextmanager
def measuring(model: K3 | Vision, work: Pass) -> Iterator[LiveBytes]:
    from k3train.ops.rehearsal import rehearsing  # it needs Triton

    pending: deque[object] = deque(maxlen=MOST_PENDING * work.alone)

    def aside(add: Callable[[], object]) -> None:
        """A CUDA graph's side branches hold their inputs for a while."""
        add()
        pending.append(add)

    with (
        rehearsing(),
        patch.object(dist, "all_to_all_single", lambda *_: None),
        patch.object(grads, "aside", aside),
        activation_policy([model], work.activations),
        LiveBytes() as live,
    ):
        yield live
