"""The projections, the loss and Muon's passes."""

import pytest
import torch
import torch.nn.functional as F

from k3train.ops import fp8, loss
from k3train.ops.dispatch import forced
from k3train.ops.grads import attach_sum
from k3train.ops.linear import kernel as linear_kernel
from k3train.ops.linear import reference as linear_reference
from k3train.ops.muon import kernel as muon_kernel
from k3train.ops.muon import reference as muon_reference
from tests.ops.compare import DEVICE, DTYPE, GRADIENT_LIMIT, assert_matches, draw, errors, needs_gpu, relative_rms


def test_linears():
    inputs = {"x": draw(37, 64), "weights": [draw(rows, 64) for rows in (16, 1024, 32, 3)], "wide": 1, "thin": 2}
    assert_matches(linear_kernel.linears, linear_reference.linears, inputs)
    assert [y.dtype for y in linear_kernel.linears(**inputs)] == [torch.float32, DTYPE, DTYPE, DTYPE]


def test_linear_adds():
    def adding(linear):
        return lambda x, weight, y: linear(x, weight, add_to=y.clone())

    inputs = {"x": draw(37, 64), "weight": draw(24, 64), "y": draw(37, 24)}
    assert_matches(adding(linear_kernel.linear), adding(linear_reference.linear), inputs)


@needs_gpu
@pytest.mark.parametrize("shape", [(37, 1040), (3, 70, 5000)])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantising_gives_each_row_its_own_scale(shape, transposed):
    x = (torch.randn(shape, device=DEVICE) * torch.logspace(-20, 20, shape[-2], device=DEVICE)[:, None]).to(DTYPE)
    codes, scales = fp8.quantise(x.mT.contiguous().mT if transposed else x)
    assert codes.is_contiguous() and (codes.float().abs().amax(-1) == 448).all()
    assert relative_rms(codes.float(), x / scales[..., None]) < 2**-5  # three bits of mantissa


@pytest.mark.parametrize(("rows", "widths"), [((3, 7), [300]), ((5,), [16, 9000, 1024]), ((70,), [144, 48])])
@pytest.mark.parametrize("transposed", [False, True])
def test_quantising_joins_its_parts(rows, widths, transposed, monkeypatch):
    """With fp32 in place of E4M3, which the interpreter lacks."""
    monkeypatch.setattr(torch, "float8_e4m3fn", torch.float32)
    parts = [draw(*rows, width, scale=width).detach() for width in widths]
    codes, scales = fp8.quantise(*(part.mT.contiguous().mT if transposed else part for part in parts))
    torch.testing.assert_close(scales, torch.cat(parts, -1).abs().amax(-1).float() / 448)
    torch.testing.assert_close(codes * scales[..., None], torch.cat(parts, -1).float())


@needs_gpu
def test_fp8_products():
    inputs = {"x": draw(256, 1024), "weights": [draw(rows, 1024) for rows in (1024, 2048, 1024, 32, 28)], "wide": 1}

    def in_fp8(**given):
        with forced("fp8"):
            return linear_kernel.linears(**given)

    found = errors(in_fp8, linear_reference.linears, inputs)
    assert all(0.02 < found.pop(name) < 0.045 for name in ("output 1", "output 2", "x"))  # two operands' rounding
    assert max(found.values()) < 0.005


@needs_gpu
def test_a_large_matrix_gets_its_gradient_in_fp8():
    def in_fp8(**given):
        with forced("fp8"):
            return linear_kernel.linear(**given)

    found = errors(in_fp8, linear_reference.linear, {"x": draw(8192, 3088), "weight": draw(3104, 3088)})
    assert all(0.02 < error < 0.045 for error in found.values()), found


def test_weight_gradients_add_up_in_the_attached_sum():
    x, weight, total = draw(37, 64), draw(24, 64), torch.ones(24, 64, device=DEVICE)
    attach_sum(weight, total)
    for _ in range(2):
        linear_kernel.linear(x, weight).backward(torch.ones_like(x[:, :24]))
    assert relative_rms(total, 1 + 2 * x.float().sum(0).expand(24, -1)) < 1e-6


@pytest.mark.parametrize("path", ["reference", "kernel"])
@pytest.mark.parametrize("vocab", [272, 8197, 50_304])
def test_head_loss_in_chunks(path, vocab, monkeypatch):
    def chunked(x, head, labels):
        with forced(path):
            return loss.head_loss(x, head, labels)

    def whole(x, head, labels):
        return F.cross_entropy(x @ head.T, labels.long(), reduction="sum")

    for limit in ("CPU_LOGITS", "GPU_LOGITS"):
        monkeypatch.setattr(loss, limit, 8 * vocab)
    labels = torch.randint(vocab, (21,), dtype=torch.int32, device=DEVICE)
    labels[:3] = torch.tensor([-100, 0, vocab - 1])
    assert_matches(chunked, whole, {"x": draw(21, 32), "head": draw(vocab, 32, scale=0.2), "labels": labels})


@needs_gpu
def test_only_training_takes_its_logits_in_fp8():
    x, head, labels = draw(256, 1024), draw(2048, 1024, scale=0.03), torch.arange(256, device=DEVICE)
    exact = loss.head_loss(x, head, labels)
    with forced("fp8"):
        trained, scored = loss.head_loss(x, head, labels), torch.no_grad()(loss.head_loss)(x, head, labels)
    assert scored == exact != trained and relative_rms(trained, exact) < 0.002
    grads = (torch.autograd.grad(total, [x, head]) for total in (trained, exact))
    assert all(relative_rms(*pair) < GRADIENT_LIMIT for pair in zip(*grads, strict=True))


def test_logits_far_above_those_before_them():
    """The kernel has by then written the earlier ones, at a shift that would overflow."""
    logits, labels = torch.randn(4, 20_000, device=DEVICE), torch.tensor([5, 9000, 19_999, 5], device=DEVICE)
    logits[:3, 9000:] += torch.tensor([[100], [21], [-100]], device=DEVICE)
    logits[3, ::7000] = torch.tensor([10.0, 28, 32])
    wanted = (logits := logits.to(DTYPE)).float().clone().requires_grad_()
    (expected := F.cross_entropy(wanted, labels, reduction="none")).sum().backward()
    with forced("kernel"):
        losses, factors = loss.cross_entropy_(logits, labels)
    torch.testing.assert_close(losses, expected)
    assert all(
        relative_rms(*rows) < GRADIENT_LIMIT for rows in zip(logits * factors[:, None], wanted.grad, strict=True)
    )


@pytest.mark.parametrize("shape", [(2, 12, 72), (1, 192, 40), (2, 250, 136)])
@pytest.mark.parametrize("transposed", [False, True])
def test_gram(shape, transposed):
    x = draw(*shape).detach()
    x, own = x.mT.contiguous().mT if transposed else x, torch.rand(len(x), 1, 1, device=DEVICE)
    assert_matches(muon_kernel.gram, muon_reference.gram, {"x": x, "gain": own, "shift": 30.0})
    assert_matches(muon_kernel.gram, muon_reference.gram, {"x": x, "gain": 0.5, "shift": 30 * own})


@pytest.mark.parametrize("nesterov", [True, False])
def test_muon_passes(nesterov):
    def step(module):
        def run(weight, master, momentum, grad, scale, lr):
            direction, master, momentum = torch.empty_like(weight), master.clone(), momentum.clone()
            module.advance(direction, momentum, grad, scale, 0.95, nesterov)
            module.descend(direction, master, weight, lr, 3.0, 0.1)
            return weight, master, momentum

        return run

    inputs = {name: torch.randn(5000, device=DEVICE) for name in ("master", "momentum", "grad")}
    inputs |= {"weight": draw(5000).detach(), "scale": torch.tensor(0.3).to(DEVICE), "lr": torch.tensor(0.5).to(DEVICE)}
    assert_matches(step(muon_kernel), step(muon_reference), inputs)
