"""The KDA kernels against the reference."""

import pytest
import torch

from k3train.ops.kda import kernel, reference, scan
from tests.ops.compare import GPU, GRADIENT_LIMIT, OUTPUT_LIMIT, assert_matches, needs_gpu, relative_rms
from tests.ops.kda_cases import EXTREME_GATES, PER_TOKEN, problem, shard, through_scan, through_states, with_gates

# Pairs that the kernels mask out may overflow first, which the interpreter's numpy reports.
pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")

LIMITS = dict.fromkeys(["decay", "beta", "weights 1", "weights 2"], 0.02)


def check(inputs, kda=kernel.kda):
    assert_matches(kda, reference.kda, inputs, LIMITS)


@pytest.mark.parametrize("size", kernel.HEAD_SIZES)
def test_documents_off_the_chunk_grid(size):
    check(problem([70, 2, 1, 3, 54], size=size))


@pytest.mark.parametrize(("lengths", "before"), [([], 3), ([1], 1), ([2], 2), ([64], 0), ([126, 1], 7)])
def test_incoming_state_and_halo(lengths, before):
    check(problem(lengths, before=before))


def test_rows_side_by_side():
    check(problem([64, 20, 44, 9], before=5, row=64))


@pytest.mark.parametrize("size", [32, 128])
def test_chained_runs(size, monkeypatch):
    monkeypatch.setattr(scan, "CHAINING_COST", 0)
    check(with_gates(problem([150, 10], size=size, before=5), [-7.0]))


@pytest.mark.parametrize("join", [through_states, through_scan])
def test_shards_equal_the_whole(join):
    heads = 8 if GPU else 2  # a_log's gradient is one cancelling sum a head: two can both land within bf16's noise
    check(with_gates(problem([4, 90, 6], heads), [-7.0]), join(kernel.kda, [0, 6, 76, 95, 100]))


@pytest.mark.parametrize("gates", EXTREME_GATES)
def test_extreme_gates(gates):
    inputs = with_gates(problem([90, 37]), EXTREME_GATES[gates])
    if (
        gates == "closed" and not GPU
    ):  # the fp32 reference has these two sums only to 4e-4, past the interpreter's limit
        for weight in inputs["weights"].a_log, inputs["weights"].dt_bias:
            weight.requires_grad_(False)
    check(inputs)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_repeated_token_written_at_full_strength(noise):
    inputs = with_gates(problem([127]), [-9.0])
    qkv = inputs["qkv"].data
    qkv.copy_(qkv[0] + noise * qkv)
    inputs["beta"].data += 4
    check(inputs)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40])
def test_gradients_of_any_size(scale):
    inputs = with_gates(problem([80]), EXTREME_GATES["closed"])
    y, _ = kernel.kda(**inputs)
    leaves, seed = [inputs[name] for name in PER_TOKEN], torch.randn_like(y)
    plain, scaled = (torch.autograd.grad(y, leaves, seed * s, retain_graph=True) for s in (1.0, scale))
    assert all(torch.equal(a * scale, b) for a, b in zip(plain, scaled, strict=True))


def test_documents_are_independent():
    """Bit for bit. Decays are summed across a chunk, so those of a neighbour do move the rounding."""
    inputs, own = problem([30, 45, 20]), slice(30, 75)
    y, _ = kernel.kda(**inputs)
    for grad in torch.autograd.grad(y[own].sum(), [inputs[name] for name in ("qkv", "beta", "gate")]):
        assert grad[own].any()
        assert not torch.cat([grad[: own.start], grad[own.stop :]]).any()
    others = {name: torch.randn_like(inputs[name]) for name in ("qkv", "beta", "gate")}
    for name, x in others.items():
        x[own] = inputs[name].data[own]
    assert torch.equal(kernel.kda(**inputs | others)[0][own], y[own])


def test_strided_inputs():
    def from_slices(**inputs):
        merged = torch.cat([inputs[name] for name in PER_TOKEN], 1)
        slices = merged.split([inputs[name].shape[1] for name in PER_TOKEN], 1)
        return kernel.kda(**inputs | dict(zip(PER_TOKEN, slices, strict=True)))

    check(problem([40]), from_slices)


def test_refuses_other_head_sizes():
    with pytest.raises(ValueError, match="head size"):
        kernel.kda(**problem([8], size=24))


@needs_gpu
@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize(("lengths", "row"), [([2048, 700, 1348, 2048], 2048), ([7000, 1192], 8192)])
def test_long_rows(lengths, row, size):
    check(problem(lengths, heads=12, size=size, row=row))


@needs_gpu
def test_past_two_billion_elements():
    tokens, start = 90_000, 89_600
    inputs = problem([start, tokens - start], heads=96, size=128)
    leaves = [inputs[name] for name in PER_TOKEN]

    def last_document(**inputs):
        y = kernel.kda(**inputs)[0][start - tokens :].clone()
        return y, *(grad[start:].clone() for grad in torch.autograd.grad(y.float().sin().sum(), leaves))

    packed, alone = last_document(**inputs), last_document(**shard(inputs, start, tokens) | {"halo": None})
    assert relative_rms(packed[0], alone[0]) <= OUTPUT_LIMIT
    assert all(relative_rms(a, b) <= GRADIENT_LIMIT for a, b in zip(packed[1:], alone[1:], strict=True))
