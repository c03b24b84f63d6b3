import pytest
import torch

from k3train.model.patches import Patches
from k3train.ops.item_attention import kernel, reference
from tests.ops.compare import DEVICE, GPU, assert_matches, draw


def square_on_a_cpu(*tensors):
    *tensors, lse = tensors
    tensors = (x.transpose(0, 1)[None] for x in tensors)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, lse[None], 0.0, False)


@pytest.mark.parametrize("sizes", [[300, 8, 256, 100, 132], [129]])
def test_squares_and_the_remainder_add_up(sizes, monkeypatch):
    torch.use_deterministic_algorithms(not GPU, warn_only=True)
    monkeypatch.setattr(kernel, "SMALLEST", 128)
    monkeypatch.setattr(kernel, "ROUND", 128)
    if not GPU:
        monkeypatch.setattr(kernel, "_square", square_on_a_cpu)
    items = Patches(torch.tensor([[1, 1, size] for size in sizes]), torch.device(DEVICE), torch.float32).within_items()
    assert_matches(
        lambda qkv: kernel.WithSquares.apply(*qkv.unbind(1), items.ranges, kernel.squares_of(items)),
        lambda qkv: reference.item_attention(*qkv.unbind(1), items),
        {"qkv": draw(sum(sizes), 3, 2, 128 if GPU else 16)},
    )
