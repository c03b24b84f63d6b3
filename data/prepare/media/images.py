"""Checks an image file, and makes an item of it."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, UnidentifiedImageError

from k3train.data.config import MediaConfig
from k3train.data.media import pixels
from k3train.data.prepare.media.attachments import CORRUPT, TOO_LARGE, Clip, Loss, Opener
from k3train.data.prepare.media.likeness import sketch

LARGEST_FILE, LONGEST_SIDE = 1 << 30, 1 << 18
WORTH_SHRINKING = 4
"""An image with this many times the pixels that the model sees is stored as the model sees it, without loss."""


def load_image(open_file: Opener, config: MediaConfig) -> Iterator[Clip]:
    data, image = read_image(open_file, config)
    size = pixels.fitted(image.size, config.max_patches)
    shown = Image.fromarray(pixels.shown(image, size))
    if image.width * image.height >= WORTH_SHRINKING * shown.width * shown.height:
        shown.save(file := io.BytesIO(), "PNG", compress_level=1)
        data = file.getvalue()
    yield Clip(f"image {image.width}x{image.height}", [data], False, 1, size, sketch(shown))


def read_image(open_file: Opener, config: MediaConfig) -> tuple[bytes, Image.Image]:
    """The file and its upright image, decoded to the last pixel."""
    with open_file() as file:
        file.seek(0, io.SEEK_END)
        if file.tell() > LARGEST_FILE:
            raise Loss(TOO_LARGE, f"an image file may have {LARGEST_FILE:,} bytes")
        file.seek(0)
        data = file.read()
    with _decoding():
        header = pixels.open_image(data)
        check_size(header.size, config)
        header.verify()  # a PNG's checksums, which decoding passes over
        image = pixels.upright(pixels.open_image(data))
    return data, image


def check_size(size: pixels.Size, config: MediaConfig) -> None:
    if size[0] * size[1] > config.max_pixels:
        raise Loss(TOO_LARGE, f"{size[0]}x{size[1]} is more than media.max_pixels={config.max_pixels}")
    if max(size) > LONGEST_SIDE:  # each line costs far more than its pixels
        raise Loss(TOO_LARGE, f"{size[0]}x{size[1]} has a side of more than {LONGEST_SIDE:,} pixels")


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Loss, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Loss(TOO_LARGE, "it has more pixels than media.max_pixels can allow") from None
    except UnidentifiedImageError:
        raise Loss(CORRUPT, f"not an image in any of {', '.join(pixels.IMAGE_FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise all kinds
        raise Loss(CORRUPT, str(error)) from None
