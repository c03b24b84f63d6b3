"""The transport for GPUs that map each other's memory: kernels write and read the peers' buffers in place.

Shapes are static and the host reads nothing. Every exchange is a write, a barrier and a read. Two in a row never use
the same buffer, so the barrier of the second also tells a rank that its peers have finished reading the first.

Shapes: R ranks, T rows on the sending rank, N rows on a receiving rank, W the rows' width.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed._symmetric_memory as symmetric_memory
import triton
import triton.language as tl
from torch import Tensor

from k3train.errors import require
from k3train.parallel.experts.planner import Plan
from k3train.parallel.experts.transport import Arrivals, Transport
from k3train.parallel.group import Group

LARGEST_BLOCK = 4096  # the elements of a row that one program moves
UNROLLED = tl.constexpr(8)  # the peers that a program has reads under way to


def share(size: int, like: Tensor, group: Group) -> tuple[Tensor, Any]:
    """A buffer that all ranks allocate together, and the handle that has its addresses and a barrier."""
    require(like.is_cuda, "parallel.transport=symmetric needs GPUs: use parallel.transport=collective.")
    assert group.handle
    buffer = symmetric_memory.empty(size, dtype=like.dtype, device=like.device)
    # torch only queues the zeroing of the buffer and its signals, which must not follow a faster peer's first write.
    torch.cuda.current_stream().record_event().synchronize()
    return buffer, symmetric_memory.rendezvous(buffer, group.handle)


class Places(NamedTuple):
    there: Tensor  # [R, T] int32: the row of each rank's buffer that a row goes to, or -1
    here: Tensor  # [1, N] int32: the index of each row of this rank's buffer, or -1 if nothing comes to it


class Symmetric(Transport[Places]):
    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group)
        self.timeout = timeout
        # By address. Outgrown buffers stay too, since a peer or a captured graph may still use them.
        self.shared: dict[int, tuple[Tensor, Any, Tensor]] = {}
        self.gathers = 0

    def allocate(self, size: int, like: Tensor) -> Tensor:
        buffer, handle = share(size, like, self.group)
        addresses = torch.tensor(handle.buffer_ptrs)
        offsets = (addresses - addresses[self.group.rank]) // buffer.itemsize
        if not self.shared:
            self.handle, self.stream = handle, torch.get_device_module(like.device).Stream()
        self.shared[buffer.untyped_storage().data_ptr()] = buffer, handle, offsets.to(like.device, non_blocking=True)
        return buffer

    def gather(self, x: Tensor) -> Tensor:
        self.gathers += 1
        table = self.buffer(f"table {self.gathers % 2}", self.group.size, x[None])
        places = x.new_full((self.group.size, 1), self.group.rank, dtype=torch.int32)
        _launch(_spread, places, x.contiguous()[None], table, self._offsets(table))
        self._barrier()
        return table

    def routes(self, plan: Plan, most_pairs: int) -> tuple[Places, Places, Arrivals]:
        def places(goes: Tensor, sent: Tensor, rows: int) -> Places:
            there = (sent[: self.group.rank].sum(0)[:, None] + goes.cumsum(1)) * goes - 1
            here = torch.arange(rows, dtype=torch.int32, device=goes.device)[None]
            return Places(there.int(), here.where(here < sent[:, self.group.rank].sum(), -1))

        table = self.gather(torch.stack([plan.tokens.sum(1), plan.loans.sum(1)]))
        rows = min(plan.tokens.numel(), most_pairs)
        tokens, loans = places(plan.tokens, table[:, 0], rows), places(plan.loans, table[:, 1], plan.loans.shape[1])
        return tokens, loans, Arrivals(rows, most_pairs, tokens.here[0] >= 0)

    def spread(self, parcels: Sequence[tuple[Places, Tensor, Tensor]]) -> Callable[[], None]:
        streams, pending = torch.get_device_module(parcels[0][1].device), list(parcels)
        self.stream.wait_stream(streams.current_stream())
        with streams.stream(self.stream):
            for route, rows, buffer in pending:
                _launch(_spread, route.there, rows.contiguous(), buffer, self._offsets(buffer))
            self._barrier()

        def wait() -> None:
            streams.current_stream().wait_stream(self.stream)
            pending.clear()  # only now may the main stream reuse their memory

        return wait

    def collect(self, parcels: Sequence[tuple[Places, Tensor, Tensor | None]]) -> list[Tensor]:
        sums, buffers = [], [self.buffer(f"answers {i}", len(rows), rows) for i, (_, rows, _) in enumerate(parcels)]
        for (route, answers, _), buffer in zip(parcels, buffers, strict=True):
            _launch(_spread, route.here, answers.contiguous(), buffer, self._offsets(buffer)[self.group.rank :])
        self._barrier()
        for (route, _, total), buffer in zip(parcels, buffers, strict=True):
            sums.append(buffer.new_empty(route.there.shape[1], *buffer.shape[1:]) if total is None else total)
            _launch(_collect, route.there, sums[-1], buffer, self._offsets(buffer), total is not None)
        return sums

    def _offsets(self, buffer: Tensor) -> Tensor:
        return self.shared[buffer.untyped_storage().data_ptr()][2]

    def _barrier(self) -> None:
        self.handle.barrier(timeout_ms=int(1000 * self.timeout))


def _launch(kernel: Any, places: Tensor, rows: Tensor, buffer: Tensor, offsets: Tensor, *options: bool) -> None:
    width = math.prod(rows.shape[1:])
    block = min(LARGEST_BLOCK, triton.next_power_of_2(width))
    grid, sizes = (len(rows) * triton.cdiv(width, block),), (len(rows), len(places), width, block)
    kernel[grid](places, rows, buffer, offsets, *sizes, *options, num_warps=min(4, triton.cdiv(block, 512)))


@triton.jit
def _block(
    places: tl.tensor, T: tl.tensor, R: tl.constexpr, W: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row and columns, and whether the row goes anywhere: most experts are not lent."""
    row, strip = tl.program_id(0) // tl.cdiv(W, BLOCK), tl.program_id(0) % tl.cdiv(W, BLOCK)
    travels = False
    for rank in tl.range(R, loop_unroll_factor=UNROLLED):
        travels |= tl.load(places + rank * T + row) >= 0
    return row.to(tl.int64), strip * BLOCK + tl.arange(0, BLOCK), travels


@triton.jit
def _on_peer(buffer: tl.tensor, offsets: tl.tensor, rank: tl.tensor, place: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The start of a row of that rank's buffer."""
    return buffer + tl.multiple_of(tl.load(offsets + rank), 16) + place.to(tl.int64) * W


@triton.jit(do_not_specialize=["T"])
def _spread(
    places: tl.tensor,  # [R, T]
    rows: tl.tensor,  # [T, W]
    buffer: tl.tensor,  # [N, W]
    offsets: tl.tensor,  # [R]: from this rank's buffer to each rank's, in elements
    T: tl.tensor,
    R: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column, travels = _block(places, T, R, W, BLOCK)
    if travels:
        values = tl.load(rows + row * W + column, column < W)
        for rank in tl.range(R, loop_unroll_factor=UNROLLED):
            place = tl.load(places + rank * T + row)
            tl.store(_on_peer(buffer, offsets, rank, place, W) + column, values, (column < W) & (place >= 0))


@triton.jit(do_not_specialize=["T"])
def _collect(
    places: tl.tensor,  # [R, T]
    sums: tl.tensor,  # [T, W]
    buffer: tl.tensor,  # [N, W]
    offsets: tl.tensor,  # [R]
    T: tl.tensor,
    R: tl.constexpr,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row, column, travels = _block(places, T, R, W, BLOCK)
    if travels:
        total = tl.zeros([BLOCK], tl.float64 if sums.dtype.element_ty == tl.float64 else tl.float32)
        if ADD:
            total += tl.load(sums + row * W + column, column < W, 0.0)
        for rank in tl.range(R, loop_unroll_factor=UNROLLED):
            place = tl.load(places + rank * T + row)
            total += tl.load(_on_peer(buffer, offsets, rank, place, W) + column, (column < W) & (place >= 0), 0.0)
        tl.store(sums + row * W + column, total, column < W)
