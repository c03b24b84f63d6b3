"""The built-in corpus for vision: snippets of text drawn into images and clips, each followed by what it shows.

A character fills one patch across and two down, so a model that starts from nothing soon learns to read. In a clip,
the snippet is typed out in place.
"""

import random
import re
from collections.abc import Iterator
from functools import cache

import numpy as np

from k3train.data.media.libraries import require_decoder
from k3train.data.media.pixels import CLIP_FRAMES, PATCH
from k3train.data.prepare.media.attachments import Attachment, Clip, Record

CELL = (2 * PATCH, PATCH)
LAYOUTS = ((1, 8), (1, 16), (2, 12))
"""Lines, and characters in a line."""
CLIP_SHARE = 1 / 8
BYTES_PER_CHARACTER = 8
"""The corpus draws this many times less text than the built-in corpus of text holds for the same budget."""


def render(name: str, source: str, text: bytes) -> Iterator[Record]:
    """A file's documents, each of two to four snippets."""
    require_decoder(video=False)
    text, rng = re.sub(rb"[^!-~]+", b" ", text), random.Random(name)
    start = 0
    while len(text) - start >= 4 * max(lines * width for lines, width in LAYOUTS):
        first, media = start, []
        for _ in range(rng.randint(2, 4)):
            lines, width = rng.choice(LAYOUTS)
            frames = rng.randint(2, CLIP_FRAMES) if rng.random() < CLIP_SHARE else 1
            snippet = text[start : start + lines * width]
            typed = [snippet[: len(snippet) * (frame + 1) // frames].ljust(len(snippet)) for frame in range(frames)]
            size = (width * CELL[1], lines * CELL[0])
            clip = Clip("", [draw(part, lines) for part in typed], False, frames, size, None)
            media.append(Attachment(start - first, name, [clip].copy))
            start += len(snippet)
        yield Record(f"{name}@{first}", source, text[first:start], media)


def draw(text: bytes, lines: int) -> bytes:
    """Black on white, as a PBM file: one bit for each pixel, and nothing to compress."""
    cells = _glyphs()[np.frombuffer(text, np.uint8)].reshape(lines, -1, *CELL)
    ink = cells.transpose(0, 2, 1, 3).reshape(lines * CELL[0], -1)
    return b"P4 %d %d\n" % ink.shape[::-1] + np.packbits(ink, axis=1).tobytes()


@cache
def _glyphs() -> np.ndarray:
    """[128, 28, 14] bool: the bitmap font that is part of Pillow, at twice its size."""
    from PIL import Image, ImageDraw, ImageFont

    font, glyphs = ImageFont.load_default_imagefont(), np.zeros((128, CELL[0] // 2, CELL[1] // 2), bool)
    for code in range(ord("!"), ord("~") + 1):
        image = Image.new("1", glyphs.shape[:0:-1])
        ImageDraw.Draw(image).text((1, 1), chr(code), 1, font)
        glyphs[code] = np.asarray(image)
    return glyphs.repeat(2, axis=1).repeat(2, axis=2)
