"""The rate of arithmetic that MFU is measured against."""

import time

import torch

from k3train.plan.machines import GPUS

DENSE_BF16_TFLOPS = {gpu.name: gpu.flops / 1e12 for gpu in GPUS}


def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOP/s of one rank, and where the figure comes from."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for name, tflops in DENSE_BF16_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12, "the data sheet"
    size = 8192 if device.type == "cuda" else 512
    x = torch.ones(size, size, dtype=dtype, device=device)

    def seconds() -> float:
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        return time.perf_counter() - start

    return 2 * size**3 / min(seconds() for _ in range(8)), "a timed matrix product"
