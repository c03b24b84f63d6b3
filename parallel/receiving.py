"""A pipeline stage whose memory does not grow with the number of micro-batches.

When it only scores, torch's own keeps every micro-batch's input. Before 2.15, it also allocates a receive buffer for
every micro-batch of a step, in both directions, and keeps them all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed import P2POp
from torch.distributed.pipelining import PipelineStage

META = torch.device("meta")


class ForgettingStage(PipelineStage):
    def backward_one_chunk(self, number: int, *args: Any, **kwargs: Any) -> None:  # type: ignore[override]
        """A schedule calls this when it only scores, too."""
        super().backward_one_chunk(number, *args, **kwargs)
        self._forget(number)

    def _forget(self, number: int) -> None:
        self._forward_chunk_states.pop(number, None)


class ReceivingStage(ForgettingStage):
    """Its buffers are meta tensors, but for the time from a hop's receipt to its use."""

    def _prepare_forward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._allocating_nothing():
            return super()._prepare_forward_infra(*args, **kwargs)

    def _prepare_backward_infra(self, *args: Any, **kwargs: Any) -> Any:
        with self._allocating_nothing():
            return super()._prepare_backward_infra(*args, **kwargs)

    def get_fwd_recv_ops(self, number: int) -> list[P2POp]:
        _renew(self.args_recv_info[number], self.device)
        return super().get_fwd_recv_ops(number)

    def get_bwd_recv_ops(self, number: int) -> list[P2POp]:
        _renew(self.grad_recv_info.get(number, ()), self.device)
        return super().get_bwd_recv_ops(number)

    def _forget(self, number: int) -> None:
        self.fwd_cache.pop(number, None)  # type: ignore[attr-defined]
        _renew([*self.args_recv_info[number], *self.grad_recv_info.get(number, ())], META)

    @contextmanager
    def _allocating_nothing(self) -> Iterator[None]:
        device, self.device = self.device, META
        yield
        self.device = device


LeanStage = ForgettingStage if torch.__version__ >= "2.15" else ReceivingStage


def _renew(receipts: Sequence[Any], device: torch.device) -> None:
    for receipt in receipts:
        if (old := getattr(receipt, "buffer", None)) is not None:  # the first stage receives nothing
            receipt.buffer = torch.empty_like(old, device=device, requires_grad=old.requires_grad)
