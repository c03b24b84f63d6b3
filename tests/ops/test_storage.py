"""Block-scaled fp8."""

import pytest
import torch

from k3train.ops.storage import kernel, reference
from tests.ops.compare import DEVICE, DTYPE, relative_rms

both_paths = pytest.mark.parametrize("path", [reference, kernel], ids=["reference", "kernel"])
E2M5 = [(fraction + 32 * (power > 0)) * 2 ** max(power - 1, 0) for power in range(4) for fraction in range(32)]


@both_paths
def test_each_value_goes_to_the_nearest_of_the_format(path):
    x = 504 * torch.rand(37, 128, device=DEVICE) - 252
    x[:, 0] = 252
    values = torch.tensor(E2M5, device=DEVICE)
    nearest = values[(x.abs()[..., None] - values).abs().argmin(-1)] * x.sign()
    torch.testing.assert_close(path.decode(*path.encode(x.flatten(), 128), x.dtype), nearest.flatten())


@both_paths
@pytest.mark.parametrize("tile", [16, 128])
def test_each_tile_has_a_scale_of_its_own(path, tile):
    x = (torch.randn(41, tile) * torch.logspace(-20, 20, 41)[:, None]).to(DEVICE, DTYPE)
    x[7] = 0
    codes, scales = path.encode(x.flatten(), tile)
    assert codes.nbytes + scales.nbytes == 41 * (tile + 4)
    assert max(map(relative_rms, path.decode(codes, scales, DTYPE).view_as(x), x)) < 0.015
