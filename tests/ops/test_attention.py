from functools import partial

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from k3train.ops.attention import KeyRanges, cudnn, kernel, reference, tiles
from tests.ops.compare import DEVICE, assert_matches, draw, needs_gpu

RELEASED, HALVED = (128, 64, 128), (64, 32, 64)


def key_ranges(first, last, row=0):
    return KeyRanges(*(torch.as_tensor(x, dtype=torch.int32, device=DEVICE) for x in (first, last)), row)


def documents(*lengths, causal=True, row=0):
    lengths = torch.tensor(lengths)
    ends = lengths.cumsum(0).repeat_interleave(lengths)
    return key_ranges(ends - lengths.repeat_interleave(lengths), torch.arange(len(ends)) + 1 if causal else ends, row)


@st.composite
def any_ranges(pick):
    """Runs of queries whose bounds stand still or slide, with gaps, overlaps and empty ranges. And the key count."""
    first, last = [0], [0]
    leap = st.sampled_from([0, 0, 1, 7, 90])
    for length in pick(st.lists(st.sampled_from([1, 5, 70, 140]), max_size=4)):
        start = pick(st.sampled_from([first[-1], last[-1]])) + pick(leap)
        end = max(start, last[-1]) + pick(leap)
        slides = pick(st.sampled_from([(0, 0), (0, 1), (1, 1)]))
        first += [start + slides[0] * i for i in range(length)]
        last += [end + slides[1] * i for i in range(length)]
    return key_ranges(first[1:], last[1:]), last[-1] + pick(leap)


def arguments(ranges, keys=None, heads=2, sizes=(16, 8, 24), **options):
    """Keys, values and the shared key are slices of wider tensors, as they are in the model."""
    own, shared, values = sizes
    queries = len(ranges.first)
    keys = queries if keys is None else keys
    k, v = draw(keys, heads, own + values, **options).split([own, values], -1)
    shared_key = draw(keys, 8 + shared, **options)[:, 8:] if shared else None
    return {
        "q": draw(queries, heads, own + shared, **options),
        "k": k,
        "v": v,
        "ranges": ranges,
        "shared_key": shared_key,
    }


def formula(q, k, v, ranges, shared_key):
    own = k.shape[-1]
    dots = torch.einsum("qhd,khd->hqk", q[..., :own], k) + torch.einsum("qhd,kd->hqk", q[..., own:], shared_key)
    key = torch.arange(len(k), device=DEVICE)
    weights = (dots / q.shape[-1] ** 0.5).exp() * ((ranges.first[:, None] <= key) & (key < ranges.last[:, None]))
    mass = weights.sum(-1, keepdim=True)
    return torch.einsum("hqk,khd->qhd", weights / (mass + (mass == 0)), v), mass[..., 0].log()


def comparable(op, **inputs):
    out, lse = op(**inputs)
    assert not lse.requires_grad
    return out, lse.masked_fill(lse == -torch.inf, -7.0)


def assert_kernel_matches(inputs):
    assert_matches(partial(comparable, kernel.attention), partial(comparable, reference.attention), inputs)


def assert_reference_is_the_formula(ranges, keys=None, **options):
    inputs = arguments(ranges, keys, dtype=torch.float64, **options)
    leaves = [inputs[name] for name in ("q", "k", "v", "shared_key")]
    actual, expected = reference.attention(**inputs), formula(**inputs)
    seed = torch.randn_like(expected[0])
    actual, expected = ((*outputs, *torch.autograd.grad(outputs[0], leaves, seed)) for outputs in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)


@given(any_ranges())
def test_reference_is_the_formula_on_any_ranges(case):
    assert_reference_is_the_formula(*case)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("sizes", [(16, 8, 16), (8, 8, 24)])
def test_reference_is_the_formula_on_documents(causal, sizes):
    assert_reference_is_the_formula(documents(1, 150, 2, 33, causal=causal), sizes=sizes)


@pytest.mark.parametrize("window", [2048, 1500])
def test_reference_never_holds_length_by_length(window):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            made.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    made, saved, last = [], [], torch.arange(2048) + 1
    inputs = arguments(key_ranges((last - window).clamp(min=0), last), heads=1, sizes=(8, 8, 8), dtype=torch.float32)
    with Watch(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        reference.attention(**inputs)[0].sum().backward()
    assert max(made) <= 2048**2 / 8
    assert sum({x.data_ptr(): x.numel() for x in saved}.values()) <= 2048**2 / 8


@given(any_ranges())
def test_kernel_matches_on_any_ranges(case):
    ranges, keys = case
    assume((ranges.last - ranges.first > 1).any())  # else the queries' gradient is 0, and has no relative error
    assert_kernel_matches(arguments(ranges, keys))


@pytest.mark.parametrize("past", [1, 70])
def test_reference_on_a_chunk_after_its_past(past):
    q, (k, v) = torch.randn(9, 2, 8, dtype=torch.float64), torch.randn(2, past + 9, 2, 8, dtype=torch.float64)
    ranges = KeyRanges(torch.zeros(9, dtype=torch.int32), torch.arange(past + 1, past + 10, dtype=torch.int32))
    plain = reference.attention(q, k, v, ranges)
    with torch.no_grad():
        torch.testing.assert_close(reference.attention(q, k, v, ranges), plain, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("queries", "keys"), [(0, 0), (0, 5), (5, 0), (5, 5)])
def test_kernel_matches_when_no_query_sees_a_key(queries, keys):
    assert_kernel_matches(arguments(key_ranges([keys] * queries, [keys] * queries), keys))


@pytest.mark.parametrize("sizes", [RELEASED, HALVED, (72, 0, 72), (128, 0, 128), (8, 0, 8), (128, 128, 128)])
@pytest.mark.parametrize("causal", [True, False])
def test_kernel_matches_on_documents(sizes, causal):
    assert_kernel_matches(arguments(documents(1, 270, 2, 33, causal=causal), sizes=sizes))


@pytest.mark.parametrize("heads", [1, 6, 8])
def test_kernel_reaches_every_head(heads):
    assert_kernel_matches(arguments(documents(70), heads=heads))


def test_portable_tiles_match(monkeypatch):
    monkeypatch.setattr(tiles, "HOPPER_WIDE", tiles.PORTABLE)
    assert_kernel_matches(arguments(documents(130, 33), sizes=RELEASED))


def test_kernel_copies_what_it_cannot_read_in_place():
    inputs = arguments(documents(9)) | {"k": draw(9, 16, 2).mT, "shared_key": draw(9, 11)[:, 3:]}
    assert_kernel_matches(inputs)


def test_too_wide_a_head_is_refused():
    with pytest.raises(ValueError, match="up to 128"):
        kernel.attention(**arguments(documents(1), sizes=(136, 8, 8)))


@needs_gpu
@pytest.mark.parametrize("sizes", [RELEASED, HALVED, (128, 0, 128)])
def test_kernel_matches_on_long_documents(sizes):
    assert_kernel_matches(arguments(documents(3001, 1, 700, 43, 1500), heads=12, sizes=sizes, scale=1.5))


@needs_gpu
@pytest.mark.parametrize("rows", [1, 2])
def test_whole_rows_match_through_cudnn(rows):
    torch.use_deterministic_algorithms(False)
    row = cudnn.SHORTEST_ROW
    assert_kernel_matches(arguments(documents(*[row] * rows, row=row), heads=3, sizes=RELEASED))


@needs_gpu
def test_offsets_pass_32_bits():
    def run(q, k, v, shared_key):
        out, lse = kernel.attention(q, k, v, documents(*[512] * (len(q) // 512)), shared_key)
        return [x[-512:].clone() for x in (out, lse.T, *torch.autograd.grad(out, (q, k, v, shared_key), v.detach()))]

    tokens = 2**31 // (96 * 128) // 512 * 512 + 1024
    inputs = [draw(tokens, *shape) for shape in [(96, 192), (96, 128), (96, 128), (64,)]]
    torch.testing.assert_close(run(*inputs), run(*(x[-512:] for x in inputs)))
