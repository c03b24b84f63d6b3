"""Where a layer's saved tensors wait for backward: rounded to 8 bits, in the host's memory, or both.

A layer's tensors leave while the next layer runs, and return while the next layer's backward does. The copies have a
stream of their own, but the main stream allocates and frees all device memory, so that one pool serves everything.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from k3train.config.activations import Policy
from k3train.model.attnres import Residuals
from k3train.model.packing import Packing
from k3train.model.views import memory_of
from k3train.ops.storage import LEAST_TILE, TILE, decode, encode

PAGE = 1 << 25  # elements. torch rounds pinned memory up to a power of two, which a whole page already is


class Shelves:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.last: Shelf | None = None

    def run(
        self, forward: Callable[[Residuals, Packing], Residuals], first: bool, residuals: Residuals, packing: Packing
    ) -> Residuals:
        """A layer's forward. `first` says that the layer which ran last is not the one before it."""
        shelf = Shelf(residuals.sources[0], None if first else self.last)
        with torch.autograd.graph.saved_tensors_hooks(shelf.pack, shelf.unpack):
            result = forward(residuals, packing)
        for closed in result.sources[:-1]:  # every later layer reads these
            shelf.items.pop((memory_of(closed), closed.dtype), None)
        if self.last:
            self.last.release()
        for item in shelf.items.values() if self.policy.fp8 else ():
            item.round()
        if self.policy.offload:
            shelf.send()
        self.last = shelf
        return result


class Item:
    """The memory behind some saved tensors. It is stored once, and lives as long as autograd holds any of them."""

    def __init__(self, x: Tensor) -> None:
        self.dtype, self.tile = x.dtype, TILE
        self.parts = [x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)]  # or codes, scales
        self.pages: list[list[Tensor]] = []  # each part's copy on the host

    def round(self) -> None:
        if self.tile >= LEAST_TILE:
            self.parts = list(encode(self.parts[0], self.tile))

    def whole(self) -> Tensor:
        if len(self.parts) > 1:
            codes, scales = self.parts
            self.parts = [decode(codes, scales, self.dtype)]
        return self.parts[0]


class Shelf:
    """What one layer saved of one micro-batch."""

    def __init__(self, source: Tensor, before: "Shelf | None") -> None:
        self.tokens, self.dtype, self.device, self.before = len(source), source.dtype, source.device, before
        self.items: WeakValueDictionary[object, Item] = WeakValueDictionary()
        self.backend: Any = torch.cuda if source.is_cuda else torch.cpu
        self.copied: Any = None  # the event that ends the copies under way
        self.wanted = False

    def pack(self, x: Tensor) -> Any:
        base = x if x._base is None else x._base
        held_anyway = base.is_leaf and base.requires_grad  # a weight, or what a pipeline stage received
        if held_anyway or not x.is_floating_point() or x.numel() < max(self.tokens, 1):
            return x.detach()
        item = self.items.setdefault((memory_of(x), x.dtype), Item(x))
        # Only plain rows of features are rounded. Attention's logits and KDA's solves would magnify the error.
        plain = x.ndim == 2 and x.dtype == self.dtype and len(x) >= self.tokens and x.stride(1) == 1
        item.tile = math.gcd(item.tile, x.stride(0), x.storage_offset(), len(item.parts[0])) if plain else 1
        return item, x.shape, x.stride(), x.storage_offset()

    def unpack(self, packed: Any) -> Tensor:
        self.fetch()
        self._wait()
        if self.before:
            self.before.fetch()
            self.before = None
        return packed if isinstance(packed, Tensor) else packed[0].whole().as_strided(*packed[1:])

    def send(self) -> None:
        with self._copying():
            for item in self.items.values():
                item.pages = [[_on_host(page) for page in part.split(PAGE)] for part in item.parts]

    def release(self) -> None:
        """Free the device's memory of what was sent, unless backward has come for it already."""
        if self.copied and not self.wanted:
            self._wait()
            for item in self.items.values():
                item.parts = []

    def fetch(self) -> None:
        if self.wanted:
            return
        self.wanted, self.copied = True, None
        away = [item for item in self.items.values() if not item.parts]
        for item in away:
            item.parts = [
                torch.empty(sum(map(len, pages)), dtype=pages[0].dtype, device=self.device) for pages in item.pages
            ]
        if away:
            with self._copying():
                for item in away:
                    for part, pages in zip(item.parts, item.pages, strict=True):
                        for place, page in zip(part.split(PAGE), pages, strict=True):
                            place.copy_(page, non_blocking=True)
        for item in self.items.values():
            item.pages = []

    @contextmanager
    def _copying(self) -> Iterator[None]:
        """On a stream that starts where the main one is now."""
        stream = self.backend.Stream()
        stream.wait_stream(self.backend.current_stream())
        with self.backend.stream(stream):
            yield
            self.copied = self.backend.Event()
            self.copied.record()

    def _wait(self) -> None:
        """The main stream does, not the host."""
        if self.copied:
            self.copied.wait()
            self.copied = None


def _on_host(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=x.is_cuda).copy_(x, non_blocking=True)
