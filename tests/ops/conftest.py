import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_and_poisoned():
    """Deterministic mode fills `torch.empty` with NaN, which exposes any element that a kernel leaves unwritten."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
