"""Clocks for the GPU."""

import gc
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch

Figures = dict[str, float]
Work = Callable[[], object]


@cache
def peer() -> ModuleType:
    from benchmarks import stock

    stock.pin_tuning()
    torch.cuda.set_stream(torch.cuda.Stream())  # graphs cannot be captured on the default stream
    torch._dynamo.config.recompile_limit = 64
    return stock


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def millis(work: Work) -> float:
    """The median time of a call, launch gaps included."""
    from triton.testing import do_bench

    return do_bench(work, warmup=100, rep=1000, return_mode="median")


def kernels(work: Work, calls: int = 1) -> list[Any]:
    """The GPU kernels of these calls, slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as trace:
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
    return sorted((e for e in trace.key_averages() if e.device_time_total), key=lambda e: -e.device_time_total)


def kernel_millis(work: Work, calls: int = 10) -> float:
    """The time that a call's kernels take, without the gaps between them."""
    work()
    return sum(event.device_time_total for event in kernels(work, calls)) / calls / 1e3


def print_kernels(title: str, work: Work, most: int = 40) -> None:
    events = kernels(work)
    print(
        f"{title}: {sum(e.device_time_total for e in events) / 1e3:.2f} ms in {sum(e.count for e in events)} launches"
    )
    for event in events[:most]:
        print(f"{event.device_time_total / 1e3:9.2f} ms {event.count:5} {event.key[:150]}", flush=True)


def activation_gib(work: Work) -> float:
    """The most that a call holds beyond what was there before it: weights, gradients and optimiser state."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def as_graph(work: Work) -> Work:
    for _ in range(3):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        work()
    return graph.replay
