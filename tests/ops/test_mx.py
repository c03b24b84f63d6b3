import pytest
import torch

from k3train.model import mxfp4
from k3train.ops.experts import Rounding
from k3train.ops.experts import kernel as experts_kernel
from k3train.ops.experts import reference as experts_reference
from k3train.ops.mx import FP4, FP8, kernel, reference
from tests.ops.compare import DEVICE, DTYPE, GPU, assert_matches, relative_rms
from tests.ops.test_experts import case


def awkward():
    """Groups of every size from 2^-40 to 2^40, many ties, and a group of zeros."""
    x = torch.randn(81, 96) * torch.randn(81, 96) ** 3 * 2.0 ** torch.arange(-40, 41)[:, None]
    x[::2] = x[::2].bfloat16().view(torch.int16).bitwise_and(-8).view(torch.bfloat16)
    x[3, :32] = 0
    return x


def test_fp8_elements_are_those_of_torchs_e4m3():
    x = awkward()
    elements, scales = reference.quantise(x, FP8)
    assert torch.equal(elements, (x.view_as(elements) / scales).to(torch.float8_e4m3fn).float())
    peaks = elements.abs().amax(-1)
    assert ((peaks >= 224) | (peaks == 0)).all()


def test_fp4_is_what_an_export_keeps():
    x = awkward()
    assert torch.equal(reference.rounded(x, FP4), mxfp4.decode(*mxfp4.encode(x.bfloat16())))


@pytest.mark.parametrize("to", [FP4, FP8])
def test_the_kernel_rounds_exactly_as_the_reference(to):
    x = awkward().to(DEVICE, DTYPE)
    assert torch.equal(kernel.rounded(x, to), reference.rounded(x, to))


def test_gradients_pass_straight_through_to_the_weights():
    inputs = case(20, 32, 32, 3, 2, dtype=torch.float64)
    names = "gate_up", "down"
    already = inputs | {name: reference.rounded(inputs[name], FP4).requires_grad_() for name in names}
    experts_reference.experts(**inputs, rounding=Rounding(weights=True)).square().sum().backward()
    experts_reference.experts(**already).square().sum().backward()
    assert all(torch.equal(inputs[name].grad, already[name].grad) for name in names)


def test_rounded_inputs_cost_a_few_percent():
    inputs = case(50, 64, 32, 3, 2, dtype=torch.float64)
    found = experts_reference.experts(**inputs, rounding=Rounding(inputs=True))
    assert 0.02 < relative_rms(found, experts_reference.experts(**inputs)) < 0.08


def test_the_experts_kernel_rounds_its_weights():
    inputs = case(70, 64, 96, 3, 2) | {"rounding": Rounding(weights=True)}
    assert_matches(experts_kernel.experts, experts_reference.experts, inputs)


def test_the_experts_kernel_rounds_its_inputs():
    """In bf16 some values fall on the other side of a step, so it need only be far nearer than no rounding is."""
    inputs = case(70, 64, 96, 3, 2)
    leaves = [inputs[name] for name in ("x", "weights", "gate_up", "down")]
    seed = torch.randn_like(inputs["x"])

    def results(op, rounding):
        out = op(**inputs, rounding=rounding)
        return out, *torch.autograd.grad(out, leaves, seed)

    found, wanted = (results(op.experts, Rounding(True, True)) for op in (experts_kernel, experts_reference))
    unrounded = results(experts_reference.experts, Rounding(weights=True))
    for mine, right, other in zip(found, wanted, unrounded, strict=True):
        assert relative_rms(mine, right) < (0.5 if GPU else 0.01) * relative_rms(other, right)
