import pytest
import torch
import torch.nn.functional as F

from k3train.ops.norm import kernel, reference
from tests.ops.compare import assert_matches, draw, needs_gpu


def test_reference_is_the_formula():
    x, gain = torch.randn(7, 24, dtype=torch.float64), torch.randn(24, dtype=torch.float64)
    torch.testing.assert_close(reference.rms_norm(x, gain, 0.1), F.rms_norm(x, (24,), gain, 0.1), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    ("tokens", "width"),
    [
        (0, 24),
        (1, 24),
        (131, 24),
        (9, 384),
        (3, 7168),
        *(pytest.param(5003, width, marks=needs_gpu) for width in (64, 128, 256, 512, 1024, 1536, 3584, 7168, 16384)),
    ],
)
def test_kernel_matches_on_a_slice_of_columns(tokens, width):
    inputs = {"x": draw(tokens, width + 24)[:, 8:-16], "gain": draw(width, dtype=torch.float32), "eps": 0.1}
    assert_matches(kernel.rms_norm, reference.rms_norm, inputs)


def test_a_program_sums_the_gain_gradient_over_many_tiles(monkeypatch):
    monkeypatch.setattr("k3train.ops.norm.rows.Tile.resident", lambda *_: 2)
    assert_matches(kernel.rms_norm, reference.rms_norm, {"x": draw(41, 512), "gain": draw(512), "eps": 1e-5})


def test_too_wide_a_row_is_refused():
    with pytest.raises(ValueError, match="at most 16384"):
        kernel.rms_norm(draw(1, 16392), draw(16392), 1e-5)
