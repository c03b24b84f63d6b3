"""A video's clip as a stream of its own, so that a loader decodes four frames and never seeks."""

from collections.abc import Sequence
from fractions import Fraction

import av
import numpy as np

from k3train.errors import require

QUALITY = {"crf": "16", "preset": "veryfast", "tune": "zerolatency", "x264-params": "cpu-independent=1"}


def encode(frames: Sequence[np.ndarray]) -> bytes:
    """Frames are [height, width, 3] uint8."""
    require(
        "libx264" in av.codecs_available,
        "This build of PyAV has no x264: pip install --force-reinstall --only-binary av av",
    )
    codec = av.CodecContext.create("libx264", "w")
    codec.height, codec.width, _ = frames[0].shape
    codec.pix_fmt, codec.time_base, codec.thread_count, codec.options = "yuv444p", Fraction(1, 8), 1, dict(QUALITY)
    pictures = [av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames]
    return b"".join(bytes(packet) for picture in [*pictures, None] for packet in codec.encode(picture))


def decode(data: bytes) -> list[np.ndarray]:
    codec = av.CodecContext.create("h264", "r")
    codec.thread_count = 1
    packets = [*codec.parse(data), *codec.parse(None), None]
    return [frame.to_ndarray(format="rgb24") for packet in packets for frame in codec.decode(packet)]
