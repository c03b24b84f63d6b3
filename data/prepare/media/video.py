"""Samples a video's frames and cuts them into clips of four, leaving out the clips in which nothing moves."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from k3train.data.config import MediaConfig
from k3train.data.media import h264, pixels
from k3train.data.media.pixels import CLIP_FRAMES, Size
from k3train.data.prepare.media.attachments import CORRUPT, STATIC, TOO_LARGE, Clip, Loss, Opener
from k3train.data.prepare.media.images import check_size, read_image
from k3train.data.prepare.media.likeness import blurred_size, is_still, sketch, thumbnail

CONTAINERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,ogg,flv,asf,gif"
ONLY_THIS_FILE = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
"""FFmpeg also reads playlists, and would open whatever they name."""
VIDEO_PATCHES, FEWEST_FRAME_PATCHES = 655_360, 1024
"""Frames shrink so that a video fits the released budget. Past a point, it takes more positions instead."""
MISSING_SECONDS = 0.25


class Frame(NamedTuple):
    time: float
    pixels: np.ndarray
    original: Size


def load_video(open_file: Opener, config: MediaConfig) -> Iterator[Clip | Loss]:
    with open_file() as file:
        try:
            with av.open(file, "r", container_options=ONLY_THIS_FILE) as container:
                yield from _clips(_sampled(container, config), config)
        except av.FFmpegError as error:
            raise Loss(CORRUPT, f"not a whole video in any of {CONTAINERS} ({error.strerror})") from None


def load_frames(files: Sequence[Opener], config: MediaConfig) -> Iterator[Clip | Loss]:
    """A video that is given as images, sampled already."""
    _check_length(len(files), config)

    def frames() -> Iterator[Frame]:
        size = None
        for number, file in enumerate(files):
            image = read_image(file, config)[1]
            size = size or _frame_size(image.size, len(files), config)
            yield Frame(number / config.fps, pixels.shown(image, size), image.size)

    return _clips(frames(), config)


def _clips(frames: Iterator[Frame], config: MediaConfig) -> Iterator[Clip | Loss]:
    """Frames are compared with the last one kept, so a slow change adds up and is seen."""
    last, still_since, count, has_moved = None, None, 0, False
    while clip := list(islice(frames, CLIP_FRAMES)):
        images, count, end = [Image.fromarray(frame.pixels) for frame in clip], count + len(clip), clip[-1].time
        small = [thumbnail(image, blurred_size(image.size, 160)) for image in images]
        moves = STATIC not in config.filters or not all(is_still(x, small[0] if last is None else last) for x in small)
        if not moves and last is not None:
            still_since = clip[0].time if still_since is None else still_since
            continue
        if still_since is not None:
            yield Loss(STATIC, f"nothing moves from {_clock(still_since)} to {_clock(clip[0].time)}")
        last, still_since, has_moved = small[-1], None, has_moved or moves
        header = "video {}x{} {}".format(*clip[0].original, _clock(clip[0].time))
        stream = h264.encode([frame.pixels for frame in clip])
        yield Clip(header, [stream], True, len(clip), images[0].size, sketch(images[0]))
    if not count:
        raise Loss(CORRUPT, "it has no frames")
    if count > 1 and not has_moved:
        raise Loss(STATIC, "nothing moves in it")
    if still_since is not None:
        yield Loss(STATIC, f"nothing moves from {_clock(still_since)} to {_clock(end)}")


def _sampled(container: av.container.InputContainer, config: MediaConfig) -> Iterator[Frame]:
    """The first frame of each 1/fps seconds, as a player shows it."""
    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or not stream.codec_context:
        raise Loss(CORRUPT, "it has no video that FFmpeg decodes")
    seconds, rate = (container.duration or 0) / av.time_base, float(stream.guessed_rate or 25)
    check_size((stream.codec_context.width, stream.codec_context.height), config)
    _check_length(stream.frames or seconds * float(stream.average_rate or 0), config)
    size, origin, time, tick = None, None, 0.0, -1
    for number, frame in enumerate(_decoded(container, stream, config)):
        _check_length(number + 1, config)
        origin = (frame.time or 0) if origin is None else origin
        stamp = number / rate if frame.time is None else frame.time - origin
        time = stamp if stamp >= time else time + 1 / rate  # a clock that starts again, as in joined recordings
        if tick < (tick := math.floor((time + 1e-3) * config.fps)):  # some containers round to the millisecond
            turns = round(frame.rotation / 90)
            original = _turned((max(round(frame.width * (stream.sample_aspect_ratio or 1)), 1), frame.height), turns)
            size = size or _frame_size(original, seconds * min(rate, config.fps), config)
            width, height = _turned(size, turns)
            rgb = frame.to_ndarray(width=width, height=height, format="rgb24", interpolation="BICUBIC")
            yield Frame(time, np.ascontiguousarray(np.rot90(rgb, turns)), original)


def _decoded(
    container: av.container.InputContainer, stream: av.VideoStream, config: MediaConfig
) -> Iterator[av.VideoFrame]:
    """Every frame. A file that was cut off decodes without an error, but ends before its header says."""
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {"max_pixels": str(config.max_pixels)}
    end = 0.0
    for packet in container.demux():
        if (stamp := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((stamp + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            for frame in stream.decode(packet):
                if packet.is_corrupt or frame.is_corrupt:
                    raise Loss(CORRUPT, f"it is damaged near {_clock(end)}")
                yield frame
    promised = max((container.duration or 0) / av.time_base, 0)
    if container.format.name == "avi":  # whose duration FFmpeg scales to the bytes that are left
        promised = float(stream.frames * (stream.time_base or 0))
    if end < promised - max(MISSING_SECONDS, 2 / (stream.guessed_rate or 25)):
        raise Loss(CORRUPT, f"it is cut off at {_clock(end)} of {_clock(promised)}")


def _turned(size: Size, turns: int) -> Size:
    return size[::-1] if turns % 2 else size


def _frame_size(size: Size, frames: float, config: MediaConfig) -> Size:
    share = max(int(VIDEO_PATCHES / max(frames, 1)), FEWEST_FRAME_PATCHES)
    return pixels.fitted(size, min(config.max_patches // CLIP_FRAMES, share))


def _check_length(frames: float, config: MediaConfig) -> None:
    if frames > config.max_frames:
        raise Loss(TOO_LARGE, f"it has more frames than media.max_frames={config.max_frames}")


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
