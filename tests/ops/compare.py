"""Compares a kernel with its reference: in bf16 on a GPU, else in fp32 in Triton's interpreter."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
OUTPUT_LIMIT, GRADIENT_LIMIT, INTERPRETED_LIMIT = 0.005, 0.01, 1e-4

needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def draw(*shape, scale=1.0, dtype=DTYPE):
    return (scale * torch.randn(shape, device=DEVICE)).to(dtype).requires_grad_()


def relative_rms(actual, expected):
    error = (actual.double() - expected.double()).norm()
    return (error / expected.double().norm()).item() if error else 0.0


def errors(kernel, reference, inputs):
    """Relative RMS error of each output and gradient. `inputs` are keyword arguments; the reference gets fp32 ones."""

    def widen(x):
        return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x.clone()

    wide = tree_map_only(torch.Tensor, widen, inputs)
    actual, expected = tree_leaves(kernel(**inputs)), tree_leaves(reference(**wide))
    found = {f"output {i}": relative_rms(a, e) for i, (a, e) in enumerate(zip(actual, expected, strict=True))}
    seeds = {i: torch.randn_like(a) for i, a in enumerate(actual) if a.requires_grad}

    def gradients(outputs, arguments):
        leaves = {
            f"{name} {i}" if i else name: x
            for name, value in arguments.items()
            for i, x in enumerate(tree_leaves(value))
            if isinstance(x, torch.Tensor) and x.requires_grad
        }
        roots, cotangents = [outputs[i] for i in seeds], [s.to(outputs[i].dtype, copy=True) for i, s in seeds.items()]
        grads = torch.autograd.grad(roots, list(leaves.values()), cotangents, materialize_grads=True)
        return dict(zip(leaves, grads, strict=True))

    if seeds:
        wanted = gradients(expected, wide)
        found |= {name: relative_rms(grad, wanted[name]) for name, grad in gradients(actual, inputs).items()}
    return found


def assert_matches(kernel, reference, inputs, limits=None):
    """`limits` holds the bf16 limits of the gradients that have one of their own."""

    def limit(name):
        if not GPU:
            return INTERPRETED_LIMIT
        return OUTPUT_LIMIT if name.startswith("output") else (limits or {}).get(name, GRADIENT_LIMIT)

    found = errors(kernel, reference, inputs)
    print(found)
    assert not {name: error for name, error in found.items() if not error <= limit(name)}
