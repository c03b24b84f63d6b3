"""Times the released-size vision tower, forward and backward on mixed image sizes, beside its peers; then the loader.

python -m benchmarks.vision                 everything
python -m benchmarks.vision ours loader     some of: ours varlen flex cudnn loader
"""

import argparse
import io
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import Tensor

from benchmarks import vision_stock
from benchmarks.timing import Figures, Work, release
from k3train.config.load import load_recipe
from k3train.data import Batch, Decoder, Item
from k3train.data.media.items import Picture
from k3train.data.media.pixels import PATCH
from k3train.data.processes import usable_cores
from k3train.model.counts import count_projector, count_tower
from k3train.model.vision import Vision
from k3train.model.weights import initialise, install
from k3train.ops.grads import attach_sum
from k3train.parallel.mesh import Mesh
from k3train.train.batches import micro_batches, visual_tokens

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


def jpeg_items(path: Path) -> list[Item]:
    """The same sizes as JPEG files of quality 90: smooth colours with a grain, which compress as photographs do."""
    from PIL import Image

    generator, items = np.random.default_rng(0), []
    with path.open("wb") as file:
        for frames, rows, columns in np.concatenate([mixed_grids(seed) for seed in range(PASSES)]).tolist():
            size = PATCH * columns, PATCH * rows
            smooth = np.asarray(
                Image.fromarray(generator.integers(230, size=(rows, columns, 3), dtype=np.uint8)).resize(size)
            )
            grain = generator.integers(16, size=(*smooth.shape[:2], 1), dtype=np.uint8)
            Image.fromarray(smooth.clip(max=239) + grain).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            picture = Picture(str(path), file.tell(), [jpeg.tell()] * frames, False, frames, *size)
            file.write(jpeg.getvalue() * frames)
            items.append(Item(0, 0, picture.grid, picture))
    return items


def loader() -> Figures:
    """From files to micro-batches in pinned memory, as a run's reading thread takes them: a step of 16 passes."""

    def read(rows: Sequence[int]) -> Batch:
        blank = np.zeros((1, LARGEST), np.int32)
        return Batch(blank, blank, blank, blank == 0, 0, items)

    figures = {}
    with TemporaryDirectory() as folder:
        items = jpeg_items(Path(folder, "media.bin"))
        for workers in (0, usable_cores() - 1):
            with closing(Decoder(workers)) as decoder:
                step = partial(micro_batches, read, 16 // PASSES, 1, Mesh.alone(DEVICE), 1, decoder)
                figures[f"patches/s with {workers} workers"] = 16 * PATCHES / median(seconds(step) for _ in range(3))
    return figures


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
