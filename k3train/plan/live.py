"""Counts the bytes of live tensors, as an allocator would."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class LiveBytes(TorchDispatchMode):
    """Of the storages that are made inside it on this kind of device."""

    def __init__(self, device: str = "meta") -> None:
        super().__init__()
        self.device, self.now, self.peak = device, 0, 0
        self.sizes: dict[int, int] = {}
        self.results: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        result = self._run(op, args, kwargs or {})
        if not any(returned.alias_info for returned in op._schema.returns):
            for x in result if isinstance(result, list | tuple) else [result]:
                if isinstance(x, Tensor) and x.device.type == self.device:
                    self._count(x.untyped_storage())
        return result

    def _run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        """torch works out most meta results in slow Python, so sums into a tensor are skipped and products recalled."""
        if not (_only_computes(op) and args[0].is_meta and "device" not in kwargs):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = op, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in (*args, kwargs))
        if key not in self.results:
            x = op(*args, **kwargs)
            self.results[key] = x.shape, x.stride(), x.dtype
        shape, stride, dtype = self.results[key]
        return torch.empty_strided(shape, stride, dtype=dtype, device="meta")

    def _count(self, storage: Any) -> None:
        if (key := id(storage)) not in self.sizes:
            self.sizes[key] = storage.nbytes()
            self.now += self.sizes[key]
            self.peak = max(self.peak, self.now)
            weakref.finalize(storage, self._free, key)

    def _free(self, key: int) -> None:
        self.now -= self.sizes.pop(key)


def _only_computes(op: Any) -> bool:
    return op._opname.rstrip("_") in ("add", "mul", "addcmul", "sum", "mm", "addmm", "baddbmm", "empty_like", "clone")
