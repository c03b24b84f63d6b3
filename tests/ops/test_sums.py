"""With sums attached, kernels add into them, and products leave unsaved the inputs that backward can make again."""

import pytest
import torch

from k3train.ops.dispatch import forced
from k3train.ops.gates import situ_glu
from k3train.ops.grads import attach_sum
from k3train.ops.linear import linear
from k3train.ops.partials import summed
from tests.ops.compare import GPU, draw, relative_rms
from tests.support import assert_close, copies, draw_documents, packed, tiny_trainer


def test_a_remade_input_is_not_saved():
    both, weight, saved = draw(9, 32), draw(8, 16), []
    attach_sum(weight, torch.zeros_like(weight, dtype=torch.float32))
    with forced("kernel"), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = linear(hidden := situ_glu(both, (4.0, 25.0)), weight)
    out.backward(torch.ones_like(out))
    assert [x.shape for x in saved] == [both.shape]
    assert relative_rms(weight.grad, hidden.float().sum(0).expand(8, -1)) < 1e-6


@pytest.mark.skipif(GPU, reason="needs the interpreter")
def test_a_trainers_sums_are_those_of_the_references():
    trainer, sums = tiny_trainer("model.layers=2", "model.experts=4", dtype=torch.float32), []
    for path in ("reference", "kernel"):
        with forced(path):
            trainer.gradients(packed([draw_documents(9, 15)], 24))
        sums.append(copies(trainer.engine.grads))
    assert_close(*sums, 1e-4)


@pytest.mark.parametrize("shape", [(1, 5), (700, 2, 19)])
def test_partial_sums(shape):
    partials = draw(*shape, dtype=torch.float32).detach()
    assert relative_rms(summed(partials), partials.double().sum(0)) < 1e-6
