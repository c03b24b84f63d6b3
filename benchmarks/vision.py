"""Times the released-size vision tower, forward and backward on mixed image sizes, beside its peers; then the loader.

python -m benchmarks.vision                 everything
python -m benchmarks.vision ours loader     some of: ours varlen flex cudnn loader
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import Tensor

from benchmarks import vision_stock
from benchmarks.media import loader_rate
from benchmarks.timing import Figures, Work, release
from k3train.config.load import load_recipe
from k3train.data.media.pixels import PATCH
from k3train.data.processes import usable_cores
from k3train.model.counts import count_projector, count_tower
from k3train.model.vision import Vision
from k3train.model.weights import initialise, install
from k3train.ops.grads import attach_sum
from k3train.train.batches import visual_tokens

PASSES, PATCHES = 4, 16_384  # each pass has exactly this many, so that the peer compiles for one shape
SMALLEST, LARGEST = 256, 16_384  # patches of a frame: images of 224 x 224 to 1792 x 1792 pixels
MODEL = load_recipe(["recipe=k3_2p8t"]).model
DEVICE = torch.device("cuda")


def mixed_grids(seed: int) -> np.ndarray:
    """Log-uniform areas, and shapes from 1:2 to 2:1. One item in eight is a clip, and a strip fills what is left."""
    generator, grids, left = np.random.default_rng(seed), [], PATCHES
    while left >= 2 * SMALLEST:
        area, aspect = np.exp(generator.uniform(np.log([SMALLEST, 0.5]), np.log([LARGEST, 2])))
        grid = 4 if generator.random() < 1 / 8 else 1, *(2 * round((area * a) ** 0.5 / 2) for a in (aspect, 1 / aspect))
        if np.prod(grid) < left:
            grids.append(grid)
            left -= np.prod(grid)
    return np.array([*grids, (1, 2, left // 2)])


def built(layers: int, dtype: torch.dtype = torch.bfloat16) -> Vision:
    vision = Vision(replace(MODEL.vision, layers=layers), MODEL.hidden)
    weights = {name: torch.empty(declared.shape, device=DEVICE) for name, declared in vision.declared.items()}
    for name, declared in vision.declared.items():
        initialise(weights[name], 0, name, declared.init, MODEL.init_std, seed=0)
        weights[name] = weights[name].bfloat16().to(torch.float32 if declared.role.wide else dtype)
    install(vision, weights, DEVICE, torch.float32)
    return vision


def one_pass(side: str, vision: Vision, seed: int) -> Callable[[], Tensor]:
    """Ours adds its gradients to fp32 sums. The peer makes new ones, and its masks are made beforehand."""
    grids, generator = torch.from_numpy(mixed_grids(seed)), torch.Generator(DEVICE).manual_seed(seed)
    pixels = torch.rand(PATCHES, 3, PATCH, PATCH, generator=generator, device=DEVICE) * 2 - 1
    grad = torch.randn(visual_tokens(grids.numpy()).sum(), MODEL.hidden, generator=generator, device=DEVICE)
    grad, forward = grad.bfloat16().to(vision.tower.patch.dtype), vision.__call__
    if side == "ours":
        for weight in vision.parameters():
            attach_sum(
                weight, weight.grad if weight.grad is not None else torch.zeros_like(weight, dtype=torch.float32)
            )
    else:
        forward = partial(vision_stock.tower, vision, attend=getattr(vision_stock, side)(grids.prod(1), DEVICE))

    def work() -> Tensor:
        if side != "ours":
            vision.zero_grad()
        (output := forward(pixels, grids)).backward(grad)
        return output.detach()

    return work


def seconds(work: Work) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def warm_up(side: str) -> Figures:
    """Compiles, checks two blocks against the fp32 reference, and times one block on sizes that it has not met."""
    found, expected = (
        [one_pass(name, vision, PASSES)().float(), *(weight.grad.float() for weight in vision.parameters())]
        for name, vision in ((side, built(2)), ("ours", built(2, torch.float32)))
    )
    errors = [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True)]
    vision = built(1)
    passes = [one_pass(side, vision, seed) for seed in range(PASSES)]
    first, again = (sum(map(seconds, passes)) for _ in range(2))
    return {
        "output error": errors[0],
        "gradient error": max(errors[1:]),
        "more ms for new sizes": 1e3 * (first - again) / PASSES,
    }


def speed(side: str) -> Figures:
    release()
    vision, grids = built(MODEL.vision.layers), np.concatenate([mixed_grids(seed) for seed in range(PASSES)])
    passes = [one_pass(side, vision, seed) for seed in range(PASSES)]
    passes[0]()
    torch.cuda.reset_peak_memory_stats()
    taken, sizes = median(seconds(lambda: [work() for work in passes]) for _ in range(3)), grids.prod(1)
    flops = count_tower(MODEL).flops(sizes.sum(), sizes @ sizes) + count_projector(MODEL).flops(
        visual_tokens(grids).sum(), 0
    )
    return {
        "ms a pass": 1e3 * taken / PASSES,
        "patches/s": sizes.sum() / taken,
        "TFLOP/s": flops / taken / 1e12,
        "GiB": torch.cuda.max_memory_allocated() / 2**30,
    }


def loader() -> Figures:
    return {f"patches/s with {workers} workers": loader_rate(workers) for workers in (0, usable_cores() - 1)}


def show(name: str, figures: Figures) -> None:
    print(f"{name}:", ", ".join(f"{value:,.{4 if abs(value) < 1 else 1}f} {what}" for what, value in figures.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=(names := ["ours", "varlen", "flex", "cudnn", "loader"]))
    if unknown := set(chosen := parser.parse_args().names) - set(names):
        parser.error(f"{unknown.pop()} is not one of {' '.join(names)}")
    if not torch.cuda.is_available():
        parser.error("the benchmark needs a GPU")
    for name in chosen:
        show(name, loader() if name == "loader" else warm_up(name) | speed(name))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")


if __name__ == "__main__":
    main()
