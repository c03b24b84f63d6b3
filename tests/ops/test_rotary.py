import pytest
import torch

from k3train.ops.rotary import kernel, reference
from tests.ops.compare import DEVICE, assert_matches, draw


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(1, 1, 8), (37, 3, 24), (19, 12, 128)])
def test_the_kernel_matches(tokens, heads, dim):
    angles = 9 * torch.rand(tokens, dim // 2, device=DEVICE)
    inputs = {"qkv": draw(tokens, 3, heads, dim), "turns": torch.polar(torch.ones_like(angles), angles)}
    assert_matches(lambda qkv, turns: kernel.rotated(qkv.clone(), turns), reference.rotated, inputs)
