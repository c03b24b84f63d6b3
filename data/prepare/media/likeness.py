"""Whether two pictures look the same.

A perceptual hash only proposes pairs, since it takes any two pages of print for one. They are the same if no spot of
their thumbnails differs by much.
"""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from k3train.data.media.pixels import LONGEST_SIDE, Size

if TYPE_CHECKING:
    from PIL.Image import Image

SKETCH, FREQUENCIES = 16, 8
BITS, UNSURE_BITS = 36, 4
SKETCH_TOLERANCE, COPY_TOLERANCE, STILL_TOLERANCE = 12, 32, 14
"""In levels of 255."""
BRIGHTER = 1.25
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


def sketch(image: "Image") -> bytes:
    return thumbnail(image.convert("L"), (SKETCH, SKETCH)).astype(np.uint8).tobytes()


def thumbnail(image: "Image", size: Size) -> np.ndarray:
    from PIL.Image import Resampling

    return np.asarray(image.resize(size, Resampling.BILINEAR), np.float32)


def blurred_size(size: Size, longest: int = LONGEST_SIDE) -> Size:
    """Small enough that compression's noise averages out."""
    scale = min(1 / 3, longest / max(size))
    return max(round(size[0] * scale), min(size[0], 8)), max(round(size[1] * scale), min(size[1], 8))


def hashes(sketches: np.ndarray) -> np.ndarray:
    """[pictures, 16] uint64 from [pictures, 256] uint8. A copy has one of them in common with its original.

    Each bit is the sign of a mixture of low frequencies. Those nearest to zero may flip, so they are given both ways.
    """
    mixtures = sketches.astype(np.int64) @ _directions()
    keys = ((mixtures > 0) << np.arange(BITS)).sum(axis=1, keepdims=True)
    for bit in np.argsort(abs(mixtures), kind="stable")[:, :UNSURE_BITS].T:
        keys = np.concatenate([keys, keys ^ (1 << bit[:, None])], axis=1)
    return keys.astype(np.uint64)


@cache
def _directions() -> np.ndarray:
    """[256, BITS]. Whole numbers, so that every machine gives the same hashes."""
    steps = np.arange(FREQUENCIES)
    waves = np.cos(np.pi / SKETCH * np.outer(np.arange(SKETCH) + 0.5, steps))
    weights = np.sqrt(np.add.outer(steps, steps)).reshape(-1, 1)  # or the few lowest would decide every bit
    mixtures = np.random.default_rng(0).standard_normal((FREQUENCIES**2, BITS)) * weights
    directions = np.round(1000 * np.kron(waves, waves) @ mixtures).astype(np.int64)
    return directions * SKETCH**2 - directions.sum(axis=0)


def difference(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The largest difference within each row of [pairs, values], once the two are equally bright."""
    first, second = first.astype(np.float32), second.astype(np.float32)
    gain = (first.mean(axis=1, keepdims=True) + 1) / (second.mean(axis=1, keepdims=True) + 1)
    gain = gain.clip(1 / BRIGHTER, BRIGHTER)
    first, second = ((side * more.clip(1)).clip(max=255) for side, more in ((first, 1 / gain), (second, gain)))
    return abs(first - second).max(axis=1)


def is_copy(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Of two items' frames, each [height, width, 3] uint8."""
    from PIL import Image

    height, width = np.minimum(first[0].shape, second[0].shape)[:2].tolist()
    size = blurred_size((width, height))
    sides = [np.array([thumbnail(Image.fromarray(frame), size) for frame in frames]) for frames in (first, second)]
    sides = [(side + side @ LUMA) / 2 for side in sides]  # colour counts half, as compression blurs it most
    return len(first) == len(second) and difference(*(x.reshape(1, -1) for x in sides))[0] <= COPY_TOLERANCE


def is_still(first: np.ndarray, second: np.ndarray) -> bool:
    """Of the thumbnails of two frames of one video."""
    return bool(abs(first - second).max() <= STILL_TOLERANCE)
