"""Past 2^31 elements in one tensor, the last tokens equal those tokens run alone.

Attention, AttnRes and the experts have this test in their own files.
"""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from k3train.ops import fp8
from k3train.ops.gates import kernel as gates
from k3train.ops.kda import kernel as kda
from k3train.ops.linear import kernel as linear
from k3train.ops.loss import kernel as loss
from k3train.ops.mx import FP8
from k3train.ops.mx import kernel as mx
from k3train.ops.norm import kernel as norm
from k3train.ops.rotary import kernel as rotary
from k3train.ops.router import kernel as router
from k3train.ops.storage import kernel as storage
from tests.ops.compare import DEVICE, DTYPE, GRADIENT_LIMIT, needs_gpu, relative_rms
from tests.ops.kda_cases import PER_TOKEN, problem

pytestmark = needs_gpu
TOKENS, HEADS, SIZE, LAST = 180_000, 96, 128, 400
WIDTH = HEADS * SIZE


def constant(*shape, dtype=DTYPE):
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(0), device=DEVICE, dtype=dtype)


def cross_entropy(x):
    logits = x.detach().clone()
    return loss.cross_entropy_(logits, x.argmax(1).int()), logits


def turned(x):
    angles = x.detach()[:, : SIZE // 2].float()
    return rotary.rotated(x.clone().view(len(x), 3, -1, SIZE), torch.polar(torch.ones_like(angles), angles))


def routed(x):
    return router.route(x.float().view(-1, 1024), constant(1024, dtype=torch.float32), 16)


OPS = {
    "norm": lambda x: norm.rms_norm(x, constant(WIDTH, dtype=torch.float32), 1e-5),
    "situ": lambda x: gates.situ_glu(torch.cat([x, x.flip(1)], 1), (4.0, 25.0)),
    "sigmoid gate": lambda x: gates.sigmoid_gate(x, x.flip(1)),
    "products": lambda x: linear.linear(linear.linear(x, constant(64, WIDTH)), constant(WIDTH, 64)),
    "router": routed,
    "rotary": turned,
    "loss": cross_entropy,
    "fp8 operands": lambda x: fp8.quantise(x.detach()),
    "fp8 operands, transposed": lambda x: fp8.quantise(x.detach().T.contiguous().T),
    "fp8 storage": lambda x: storage.decode(*storage.encode(x.detach().flatten(), 128), DTYPE),
    "mx": lambda x: mx.rounded(x.detach(), FP8),
}


def assert_equal(packed, alone):
    for found, expected in zip(packed, alone, strict=True):
        assert expected.double().norm() > 0 and relative_rms(found, expected) <= GRADIENT_LIMIT


@pytest.mark.parametrize("name", OPS)
def test_ops_on_single_tokens(name):
    def last_tokens(x):
        outputs = tree_leaves(OPS[name](x := x.detach().requires_grad_()))
        tails = [y.reshape(len(x), -1)[-LAST:].float().clone() for y in outputs]
        if roots := [y for y in outputs if y.requires_grad]:
            tails.append(torch.autograd.grad(roots, x, [y.detach().flip(-1) for y in roots])[0][-LAST:].clone())
        return [tail.detach() for tail in tails]

    x = constant(TOKENS, WIDTH)
    assert_equal(last_tokens(x), last_tokens(x[-LAST:]))


def test_kda_with_every_tensor_that_large():
    """The inputs and the output's gradient share their memory, so that this fits 80 GB."""

    def last_document(first, d_y, *per_token):
        leaves = {name: x.detach().requires_grad_() for name, x in zip(PER_TOKEN, per_token, strict=True)}
        y = kda.kda(**inputs | leaves | {"first": first})[0]
        tail, root = y[-LAST:].detach().clone(), get_gradient_edge(y)
        del y
        return tail, *(grad[-LAST:].clone() for grad in torch.autograd.grad([root], list(leaves.values()), [d_y]))

    torch.cuda.empty_cache()
    inputs, qkv = problem([LAST], HEADS, SIZE), constant(TOKENS, 3 * WIDTH)
    decay, gate, d_y = qkv.view(3, TOKENS, WIDTH)
    tensors = d_y, qkv, decay, constant(TOKENS, HEADS), gate
    first = torch.cat([inputs["first"].new_zeros(TOKENS - LAST), inputs["first"] + TOKENS - LAST])
    assert_equal(last_document(first, *tensors), last_document(inputs["first"], *(x[-LAST:] for x in tensors)))
