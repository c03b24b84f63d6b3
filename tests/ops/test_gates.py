import pytest
import torch

from k3train.ops.gates import kernel, reference
from tests.ops.compare import assert_matches, draw, needs_gpu

CAPS = (4.0, 25.0)
SHAPES = [(0, 8), (1, 8), (37, 72), (5, 1032), pytest.param(4099, 1536, marks=needs_gpu)]


def test_situ_has_its_known_values_and_its_bound():
    both = torch.tensor([[1, 1], [-2, 3], [10, 50], [1e9, -1e9]], dtype=torch.float64)
    assert reference.situ_glu(both, CAPS).flatten().tolist() == pytest.approx([0.715818, -0.657874, 95.108, -100], 1e-6)


def test_sigmoid_gate_is_the_formula_in_fp64():
    x, gate = torch.randn(2, 9, 8, dtype=torch.float64)
    torch.testing.assert_close(reference.sigmoid_gate(x, gate), x / (1 + torch.exp(-gate)), rtol=1e-14, atol=0)


@pytest.mark.parametrize("scale", [0.1, 3, 30])
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_situ_kernel(tokens, width, scale):
    assert_matches(kernel.situ_glu, reference.situ_glu, {"both": draw(tokens, 2 * width, scale=scale), "caps": CAPS})


@pytest.mark.parametrize(("tokens", "width"), SHAPES)
def test_sigmoid_gate_kernel(tokens, width):
    inputs = {"x": draw(tokens, width), "gate": draw(tokens, width, scale=4)}
    assert_matches(kernel.sigmoid_gate, reference.sigmoid_gate, inputs)


def test_kernels_take_column_slices_of_inputs_and_gradients():
    def sliced(ops):
        def run(x):
            return torch.cat([ops.situ_glu(x[:, 8:56], (2.0, 3.0)), ops.sigmoid_gate(x[:, :16], x[:, 56:])], 1)

        return run

    assert_matches(sliced(kernel), sliced(reference), {"x": draw(19, 72, scale=2)})
