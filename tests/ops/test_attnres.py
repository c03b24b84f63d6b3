from functools import partial

import pytest
import torch
import torch.nn.functional as F

from k3train.ops.attnres import kernel, reference
from tests.ops.compare import assert_matches, draw, needs_gpu


def arguments(count, tokens, width, updated=True):
    return {
        "sources": [draw(tokens, width, scale=1 + i) for i in range(count)],
        "update": draw(tokens, width) if updated else None,
        "query": [draw(width, scale=width**-0.5, dtype=torch.float32), draw(width, dtype=torch.float32)],
        "gain": draw(width, dtype=torch.float32),
        "eps": 0.1,
    }


def test_reference_is_the_formula():
    *sources, update = torch.randn(4, 5, 16, dtype=torch.float64)
    *query, gain = torch.randn(3, 16, dtype=torch.float64)
    values = torch.stack([*sources[:-1], sources[-1] + update])
    mixed = torch.einsum("nt,ntw->tw", (F.rms_norm(values, (16,), query[1], 0.1) @ query[0]).softmax(0), values)
    out, returned = reference.attnres(sources, update, query, gain, 0.1)
    torch.testing.assert_close(out, F.rms_norm(mixed, (16,), gain, 0.1), rtol=0, atol=1e-13)
    assert torch.stack(returned).equal(values)


@pytest.mark.parametrize(
    ("count", "tokens", "width", "updated"),
    [
        (2, 0, 24, True),
        (1, 1, 24, True),
        (3, 131, 24, False),
        (16, 9, 384, True),
        (2, 3, 7168, True),
        *(pytest.param(5, 5003, w, True, marks=needs_gpu) for w in (128, 256, 384, 1024, 2048, 4096, 7168, 16384)),
    ],
)
def test_kernel_matches(count, tokens, width, updated):
    assert_matches(kernel.attnres, reference.attnres, arguments(count, tokens, width, updated))


@pytest.mark.parametrize("used", [[0], [0, 2], [1, 3]])
def test_outputs_may_go_unused(used, monkeypatch):
    def some(op, **inputs):
        out, sources = op(**inputs)
        return [(out, *sources)[i] for i in used]

    monkeypatch.setattr("k3train.ops.norm.rows.Tile.resident", lambda *_: 2)  # several tiles to a program
    assert_matches(partial(some, kernel.attnres), partial(some, reference.attnres), arguments(3, 21, 512))


@pytest.mark.parametrize("op", [kernel.attnres, reference.attnres])
def test_one_source_gives_the_query_no_gradient(op):
    inputs = arguments(1, 9, 64)
    out, _ = op(**inputs)
    out.backward(torch.randn_like(out))
    assert not any(vector.grad.any() for vector in inputs["query"])


def test_one_source_needs_no_query():
    assert_matches(kernel.attnres, reference.attnres, arguments(1, 9, 64) | {"query": ()})


def test_kernel_saves_nothing_large_but_the_sources():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        _, sources = kernel.attnres(**arguments(3, 9, 64))
    assert {x.data_ptr() for x in saved if x.numel() >= 9 * 64} == {x.data_ptr() for x in sources}


def test_too_many_sources_are_refused():
    with pytest.raises(ValueError, match="at most 16 sources"):
        kernel.attnres(**arguments(17, 1, 8))


@needs_gpu
def test_offsets_pass_32_bits():
    def run(sources):
        out, _ = kernel.attnres(**inputs | {"sources": sources})
        return [x[-8:].clone() for x in (out, *torch.autograd.grad(out, sources, out))]

    inputs = arguments(2, 2**31 // 7168 + 16, 7168, updated=False)
    torch.testing.assert_close(run(inputs["sources"]), run([x[-8:] for x in inputs["sources"]]), rtol=0, atol=0)
