"""From an image file to the tower's patches, as K3's released processor makes them."""

import io
import math
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

PATCH, MERGE, CLIP_FRAMES = 14, 2, 4
MOST_PATCHES, LONGEST_SIDE = 1 << 16, 512 * PATCH
SQUARE, WHITE, GREY = 8, 255, 180
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "JPEG2000", "PPM")
"""Pillow knows more, and hands some of them to other programs."""

Size = tuple[int, int]
"""Width and height in pixels."""
Grid = tuple[int, int, int]
"""Frames, rows of patches and columns of patches."""


def fitted(size: Size, most_patches: int = MOST_PATCHES) -> Size:
    """The size at which an image is shown. It is never enlarged, and rounding may take it a little past the limit."""
    width, height = size
    patches = max(width // PATCH, 1) * max(height // PATCH, 1)
    scale = min(1, math.sqrt(most_patches / patches), LONGEST_SIDE / width, LONGEST_SIDE / height)
    return max(int(width * scale), 1), max(int(height * scale), 1)


def grid_of(frames: int, size: Size) -> Grid:
    width, height = (-(-side // (MERGE * PATCH)) * MERGE for side in size)
    return frames, height, width


def open_image(data: bytes) -> "Image":
    """Reads the header only."""
    from PIL import Image

    with warnings.catch_warnings(action="ignore"):  # of its size, which `max_pixels` judges
        return Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)


def upright(image: "Image") -> "Image":
    """The image as a viewer shows it: turned as its EXIF says, in RGB, or in RGBA if it has transparency."""
    from PIL import Image, ImageCms, ImageOps

    image.load()
    with (
        warnings.catch_warnings(action="ignore"),
        suppress(SyntaxError, TypeError, ValueError, AttributeError, struct.error),
    ):
        ImageOps.exif_transpose(image, in_place=True)  # it turns the image before it stumbles over any other tag
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255
        values, clear = np.nan_to_num(np.asarray(image, np.float32)), image.info.get("transparency")
        is_16_bit = ";16" in image.mode or (image.format, image.mode) == ("PPM", "I")
        white = 65535 if is_16_bit else next((top for top in (1, 255) if values.max() <= top), 65535)
        image = Image.fromarray((values * (255 / white)).clip(0, 255).round().astype(np.uint8))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # a viewer passes over a profile that does not fit
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.buildTransform(io.BytesIO(profile), screen, "CMYK", "RGB").apply(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def shown(image: "Image", size: Size) -> np.ndarray:
    """[height, width, 3] uint8: an upright image at this size, with any transparency laid over a chessboard."""
    from PIL.Image import Resampling

    pixels = np.asarray(image if image.size == size else image.resize(size, Resampling.BICUBIC))
    if image.mode == "RGB":
        return pixels
    rows, columns = (np.arange(side) // SQUARE % 2 for side in pixels.shape[:2])
    board = np.where(rows[:, None] == columns, np.float32(WHITE), np.float32(GREY))[..., None]
    alpha = pixels[..., 3:] / np.float32(255)
    return (alpha * pixels[..., :3] + (1 - alpha) * board).astype(np.uint8)


def patches(frames: Sequence[np.ndarray]) -> np.ndarray:
    """[t * h * w, 3, 14, 14] uint8, by frame, row and column, of frames [height, width, 3] padded with black."""
    height, width, _ = frames[0].shape
    count, rows, columns = grid_of(len(frames), (width, height))
    canvas = np.zeros((count, 3, rows * PATCH, columns * PATCH), np.uint8)
    for plane, frame in zip(canvas, frames, strict=True):
        plane[:, :height, :width] = frame.transpose(2, 0, 1)
    lines = canvas.view(f"V{PATCH}").reshape(count, 3, rows, PATCH, columns)  # a patch's line moves as one element
    return np.ascontiguousarray(lines.transpose(0, 2, 4, 1, 3)).view(np.uint8).reshape(-1, 3, PATCH, PATCH)


def preprocess(files: Sequence[bytes], most_patches: int = MOST_PATCHES) -> tuple[np.ndarray, Grid]:
    """The patches and grid of one image, or of the frames of one clip. `pixel_values` is `patches / 127.5 - 1`."""
    images = [upright(open_image(file)) for file in files]
    size = fitted(images[0].size, most_patches)
    return patches([shown(image, size) for image in images]), grid_of(len(images), size)
