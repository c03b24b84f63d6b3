"""What the readers of documents with media hand on: the text, and the images and videos attached to places in it."""

from collections.abc import Callable, Iterable, Sequence
from typing import IO, NamedTuple

from k3train.data.media.pixels import Size

MISSING, CORRUPT, TOO_LARGE, STATIC = "missing_media", "corrupt_media", "media_too_large", "static_video"
LOSSES = (MISSING, CORRUPT, TOO_LARGE, STATIC)
LONGEST_CAPTION = 1024
"""Up to this many bytes, a document's text only describes its media, and no rule for text judges it."""
LONGEST_ALT_TEXT = 256
"""Up to this many bytes, it is not worth keeping a second encoding of a picture for."""

Opener = Callable[[], IO[bytes]]


class Loss(Exception):
    """Why a file, or a stretch of a video, is left out."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason, self.detail = reason, detail


class Clip(NamedTuple):
    """An item as the store will hold it. An image is a clip of one frame."""

    header: str
    files: list[bytes]
    is_h264: bool
    frames: int
    size: Size
    sketch: bytes | None
    """By which its copies are found."""


class Attachment(NamedTuple):
    place: int
    """How many bytes of the text come before it."""
    name: str
    load: Callable[[], Iterable[Clip | Loss]]
    """Gives its clips and the stretches left out between them. It raises a `Loss` if the whole file has to go."""


class Record(NamedTuple):
    id: str | None
    source: str
    text: bytes
    media: list[Attachment]
    stamps: Sequence[dict] = ()
    """Of the local files that its media were looked for in, once they are loaded."""
