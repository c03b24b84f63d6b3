"""The serial kernels, which carry a head's state or its gradient along a run of chunks.

The state is held transposed (value x key) in registers, where it is the left operand of each matmul. Its value rows
are independent, so several programs share a head.

Runs go side by side. Where rows are many, each run is whole rows. Where they are too few to fill the card, the runs
are *chained*: a first pass finds each one's affine summary, and those give every run its starting state.

Shapes: H heads, D channels a head, N chunks, C tokens a chunk, R chained runs (1 if they are not chained).
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from k3train.ops.card import card
from k3train.ops.kda.chunk import CHUNK, MOST_CHANNELS, Inputs, blocks, gradient_unit, warps
from k3train.ops.kda.prepare import Operands
from k3train.ops.kda.reference import StateScan

MOST_CHAINED = 16  # each chained run costs a small launch
CHAINING_COST = 32  # in steps of the scan, beyond the second pass


class Runs(NamedTuple):
    number: int
    span: int  # chunks a run
    chained: bool


def schedule(x: Inputs, row: int, must_chain: bool) -> Runs:
    heads, chunks, size = x.sizes
    fit = max(1, card(x.qkv.device).processors // (heads * math.ceil(size / MOST_CHANNELS)))
    row_span = min(math.lcm(row, CHUNK.value) // CHUNK.value, chunks)
    span = math.ceil(chunks / min(fit, MOST_CHAINED))
    chained = must_chain or 2 * span + CHAINING_COST < row_span
    span = span if chained else row_span
    return Runs(math.ceil(chunks / span), span, chained)


def chain(transitions: Tensor, offsets: Tensor, state: Tensor, across: StateScan | None, reverse: bool) -> Tensor:
    """What enters each run [R, H, D, D], from their summaries, the `state` that enters the first (in reverse, the
    last), and whatever other shards add to it."""
    steps = list(zip(transitions, offsets, strict=True))[:: -1 if reverse else 1]

    def walk(state: Tensor, count: int) -> list[Tensor]:
        states = [state]
        for transition, offset in steps[:count]:
            states.append(torch.baddbmm(offset, transition, states[-1]))
        return states

    if across is not None:
        whole = reduce(torch.matmul, [transition for transition, _ in reversed(steps)])
        state = state + across(whole, walk(state, len(steps))[-1], reverse)
    return torch.stack(walk(state, len(steps) - 1)[:: -1 if reverse else 1])


def summarise(operands: Operands, values: Tensor, runs: Runs) -> tuple[Tensor, Tensor]:
    """Each run's transition and offset [R, H, D, D]: it takes a state S to transition @ S + offset."""
    heads, _, size = operands.kept.shape
    ends = operands.kept.new_empty(2, runs.number, heads, size, size)
    inputs = *matrices(operands, reading=False), value_blocks(values)
    launch(forward_kernel, operands, runs, (*inputs, None, ends, None, None), copies=2, stages=2)
    return ends[1], ends[0]


def scan_forward(operands: Operands, values: Tensor, starts: Tensor, runs: Runs) -> tuple[Tensor, Tensor, Tensor]:
    """The written values and the outputs [H, N, C, D], and the outgoing state."""
    written, outputs, ends = torch.empty_like(values), torch.empty_like(values), torch.empty_like(starts)
    inputs = *matrices(operands), value_blocks(values), starts
    launch(forward_kernel, operands, runs, (*inputs, ends, value_blocks(written), value_blocks(outputs)))
    return written, outputs, ends[-1]


def replay(operands: Operands, written: Tensor, starts: Tensor, runs: Runs) -> Tensor:
    """Each chunk's incoming state, transposed [H, N, D, D], rebuilt from the values that the forward pass wrote."""
    size = written.shape[-1]
    states = written.new_empty(*operands.kept.shape, size)
    inputs = blocks(operands.writers), value_blocks(written), starts
    launch(replay_kernel, operands, runs, (*inputs, blocks(states, min(size, MOST_CHANNELS))), stages=4)
    return states


def summarise_backward(operands: Operands, d_outputs: Tensor, peaks: Tensor, runs: Runs) -> Tensor:
    """The gradient of each run's incoming state [R, H, D, D] through that run's outputs alone."""
    heads, _, size = operands.kept.shape
    d_starts = operands.kept.new_empty(runs.number, heads, size, size)
    inputs = *matrices(operands), value_blocks(d_outputs), peaks
    launch(backward_kernel, operands, runs, (*inputs, None, d_starts, None, None))
    return d_starts


def scan_backward(
    operands: Operands, d_outputs: Tensor, peaks: Tensor, d_ends: Tensor, d_values: Tensor, runs: Runs
) -> tuple[Tensor, Tensor]:
    """Fills `d_values`. Returns the gradient of each chunk's outgoing state, transposed [H, N, D, D], and that of the
    incoming state. All but the last are in gradient units."""
    size = d_values.shape[-1]
    d_states, d_starts = d_values.new_empty(*operands.kept.shape, size), torch.empty_like(d_ends)
    inputs = *matrices(operands), value_blocks(d_outputs), peaks, d_ends
    halves = blocks(d_states, min(size, MOST_CHANNELS), size // 2)
    launch(backward_kernel, operands, runs, (*inputs, d_starts, value_blocks(d_values), halves))
    return d_states, d_starts[0]


def launch(
    kernel: triton.JITFunction, operands: Operands, runs: Runs, arguments: tuple, copies: int = 1, stages: int = 3
) -> None:
    (heads, chunks, size), device = operands.kept.shape, operands.kept.device
    values = min(size, MOST_CHANNELS)
    staged = card(device).hopper and size >= 32  # a stage of `kept` must fill the 128 bytes that copies align to
    kernel[runs.number * heads * size // values, copies](
        *arguments, blocks(operands.kept, 1), chunks, runs.span, int(runs.chained),
        H=heads, D=size, VALUES=values, STAGES=stages if staged else 1, num_warps=warps(device),
    )  # fmt: skip


def matrices(operands: Operands, reading: bool = True) -> list[TensorDescriptor | None]:
    queries, reads = (blocks(x) if reading else None for x in (operands.queries, operands.reads))
    return [queries, blocks(operands.erasers), blocks(operands.writers), blocks(operands.solve), reads]


def value_blocks(x: Tensor) -> TensorDescriptor:
    return blocks(x, columns=min(x.shape[-1], MOST_CHANNELS))


@triton.jit
def assignment(
    chunks: tl.tensor, span: tl.tensor, chained: tl.tensor, H: tl.constexpr, D: tl.constexpr, VALUES: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's head, first value row, chunks (counted through all heads) and place in [R, H, D, D], and whether
    the state at its start and at its end has such a place."""
    job, value = tl.program_id(0) // (D // VALUES), tl.program_id(0) % (D // VALUES) * VALUES
    head, start = job % H, job // H * span
    end = tl.minimum(start + span, chunks)
    place = (
        tl.where(chained != 0, job, head) * D * D + tl.arange(0, D)[None, :] * D + value + tl.arange(0, VALUES)[:, None]
    )
    opens, closes = (chained != 0) | (start == 0), (chained != 0) | (end == chunks)
    return head, value, head * chunks + start, head * chunks + end, place, opens, closes


@triton.jit(do_not_specialize=["chunks", "span", "chained"])
def forward_kernel(
    queries: tl.tensor,
    erasers: tl.tensor,
    writers: tl.tensor,
    solve: tl.tensor,
    reads: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,  # None to summarise: one copy starts from zero, and another from I with no values
    ends: tl.tensor,
    written: tl.tensor,
    outputs: tl.tensor,
    kept: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    chained: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    HALF: tl.constexpr = values.dtype
    _, value, start, end, place, opens, closes = assignment(chunks, span, chained, H, D, VALUES)
    if starts is None:
        copy = tl.program_id(1)
        state = tl.where(value + tl.arange(0, VALUES)[:, None] == tl.arange(0, D)[None, :], copy.to(tl.float32), 0.0)
        ends += copy * tl.num_programs(0) * VALUES * D
    else:
        state = tl.load(starts + place, opens, 0.0)
    for chunk in tl.range(start, end, num_stages=STAGES):
        row, rounded = chunk * CHUNK, state.to(HALF)
        target = values.load([row, value]).T.to(tl.float32)
        if starts is None:
            target *= 1 - copy
        error = target - tl.dot(rounded, erasers.load([row, 0]).T)
        new = tl.dot(error.to(HALF), solve.load([row, 0])).to(HALF)
        if starts is not None:
            written.store([row, value], new.T)
            out = tl.dot(new, reads.load([row, 0]), tl.dot(rounded, queries.load([row, 0]).T))
            outputs.store([row, value], out.to(HALF).T)
        state = tl.dot(new, writers.load([row, 0]), state * kept.load([chunk, 0]))
    tl.store(ends + place, state, closes)


@triton.jit(do_not_specialize=["chunks", "span", "chained"])
def replay_kernel(
    writers: tl.tensor,
    written: tl.tensor,
    starts: tl.tensor,
    states: tl.tensor,
    kept: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    chained: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    _, value, start, end, place, opens, _ = assignment(chunks, span, chained, H, D, VALUES)
    state = tl.load(starts + place, opens, 0.0)
    for chunk in tl.range(start, end, num_stages=STAGES):
        row = chunk * CHUNK
        states.store([chunk * D + value, 0], state.to(states.dtype))
        state = tl.dot(written.load([row, value]).T, writers.load([row, 0]), state * kept.load([chunk, 0]))


@triton.jit(do_not_specialize=["chunks", "span", "chained"])
def backward_kernel(
    queries: tl.tensor,
    erasers: tl.tensor,
    writers: tl.tensor,
    solve: tl.tensor,
    reads: tl.tensor,
    d_outputs: tl.tensor,
    peaks: tl.tensor,
    d_ends: tl.tensor,  # None to summarise
    d_starts: tl.tensor,
    d_values: tl.tensor,
    d_states: tl.tensor,
    kept: tl.tensor,
    chunks: tl.tensor,
    span: tl.tensor,
    chained: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    VALUES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    HALF: tl.constexpr = queries.dtype
    head, value, start, end, place, opens, closes = assignment(chunks, span, chained, H, D, VALUES)
    unit = gradient_unit(peaks + head)
    d_state = tl.zeros((VALUES, D), tl.float32) if d_ends is None else tl.load(d_ends + place, closes, 0.0) * (1 / unit)
    for step in tl.range(end - start, num_stages=STAGES):
        chunk = end - 1 - step
        row, rounded = chunk * CHUNK, d_state.to(HALF)
        if d_ends is not None:  # stores share one small buffer, so they are cut alike and spread through the step
            low, high = rounded.reshape(VALUES, 2, D // 2).permute(0, 2, 1).split()
            d_states.store([chunk * D + value, 0], low)
        d_out = (d_outputs.load([row, value]).T.to(tl.float32) * (1 / unit)).to(HALF)
        d_new = tl.dot(d_out, reads.load([row, 0]).T, tl.dot(rounded, writers.load([row, 0]).T))
        if d_ends is not None:
            d_states.store([chunk * D + value, D // 2], high)
        d_error = tl.dot(d_new.to(HALF), solve.load([row, 0]).T).to(HALF)
        d_state = tl.dot(d_out, queries.load([row, 0]), d_state * kept.load([chunk, 0]))
        if d_ends is not None:
            d_values.store([row, value], d_error.T)
        d_state = tl.dot(-d_error, erasers.load([row, 0]), d_state)
    tl.store(d_starts + place, d_state * unit, opens)
