"""Measures the media pipeline: how fast the loader gives patches, and what the filters find.

python -m benchmarks.media loader --workers 15      on made-up photographs and video of mixed sizes
python -m benchmarks.media filters FOLDER           on the images and videos in FOLDER, and damaged copies of them
"""

import argparse
import io
import json
import tempfile
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance

from k3train.data import Curriculum, Decoder, Loader, TokenStore
from k3train.data.config import DataConfig, Stage
from k3train.data.media import pixels
from k3train.data.prepare.build import build, plan
from k3train.data.prepare.inputs import IMAGE_SUFFIXES, VIDEO_SUFFIXES

SIZES = [(224, 224)] * 8 + [(640, 480)] * 16 + [(1024, 768)] * 8 + [(1920, 1080)] * 3 + [(4032, 3024)]
ROW = 1 << 15
AHEAD = 3


def photograph(size: tuple[int, int], seed: int) -> Image.Image:
    """Noise at every scale, which compresses about as a photograph does."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (1, 1), "grey")
    for shrink, strength in ((128, 90), (32, 40), (8, 20), (2, 10)):
        image = image.resize([max(side // shrink, 3) for side in size], Image.Resampling.BICUBIC)
        noise = rng.integers(-strength, strength, (image.height, image.width, 3), np.int16)
        image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    return image.resize(size, Image.Resampling.BICUBIC)


def panning(size: tuple[int, int], frames: int, seed: int) -> list[np.ndarray]:
    scene = np.asarray(photograph((size[0] + 4 * frames, size[1]), seed))
    return [np.ascontiguousarray(scene[:, 4 * frame : 4 * frame + size[0]]) for frame in range(frames)]


def image_file(image: Image.Image, format: str = "JPEG", **options: object) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def video_file(frames: Iterable[np.ndarray], fps: int = 24, format: str = "matroska", crf: int = 23) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream("libx264", fps, {"crf": str(crf), "preset": "veryfast"})
        for number, frame in enumerate(frames):
            if not number:
                stream.cctx.height, stream.cctx.width, _ = frame.shape
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    return file.getvalue()


def prepared(folder: Path, files: Iterable[tuple[str, str, bytes]], **settings: object) -> TokenStore:
    """A store of one document for each id, column and file."""
    with (folder / "documents.jsonl").open("w") as lines:
        for number, (name, column, data) in enumerate(files):
            (folder / str(number)).write_bytes(data)
            print(json.dumps({"id": name, "text": f"Picture {number}.", column: str(number)}), file=lines)
    config = DataConfig(str(folder / "documents.jsonl"), held_out_tokens=0, max_removed=1, **settings)
    build(plan(config), folder / "store")
    return TokenStore(folder / "store")


def loader_rate(workers: int, seconds: float = 3, video: bool = False) -> float:
    """Patches a second that reach this process from the store: of JPEGs of `SIZES`, or of 640 x 360 video.

    With no workers, it is per CPU second.
    """
    clock = time.perf_counter if workers else time.process_time
    if video:
        files = [(str(seed), "video", video_file(panning((640, 360), 48, seed))) for seed in range(3)]
    else:
        files = [(str(n), "image", image_file(photograph(size, n), quality=90)) for n, size in enumerate(SIZES)]
    with tempfile.TemporaryDirectory() as folder:
        store = prepared(Path(folder), files, workers=1)
        loader, decoder = Loader(store, Curriculum([Stage(ROW, 10_000 * ROW, ROW)]), 0), Decoder(workers)
        waiting = deque(decoder.submit(loader.batch(step + 1, [0]).items) for step in range(AHEAD))

        def timed(steps: Iterator[int], limit: float) -> float:
            start, patches = clock(), 0
            while (elapsed := clock() - start) < limit:
                waiting.append(decoder.submit(loader.batch(next(steps), [0]).items))
                patches += len(waiting.popleft()())
            return patches / elapsed

        steps = iter(range(AHEAD + 1, 10_000))
        for _ in range(AHEAD + 1):  # the workers start, and the steps decoded meanwhile are used up
            timed(steps, 1e-3)
        rate = timed(steps, seconds)
        decoder.close()
    return rate


def _scaled(image: Image.Image, scale: float) -> Image.Image:
    return image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)


def _overwritten(data: bytes, rng: np.random.Generator) -> bytes:
    start = int(rng.integers(len(data) // 4, 3 * len(data) // 4))
    return data[:start] + rng.bytes(512) + data[start + 512 :]


COPIES: dict[str, Callable[[Image.Image], bytes]] = {
    "copy, half the size": lambda image: image_file(_scaled(image, 0.5), quality=85),
    "copy, JPEG quality 40": lambda image: image_file(image, quality=40),
    "copy, WebP at 0.8 of the size": lambda image: image_file(_scaled(image, 0.8), "WEBP", method=0),
    "copy, 10% brighter": lambda image: image_file(ImageEnhance.Brightness(image).enhance(1.1), quality=85),
    "copy, 2% cropped": lambda image: image_file(image.crop((image.width // 50, 0, *image.size)), quality=85),
}


def _planted(paths: list[Path]) -> Iterator[tuple[str, str, bytes]]:
    rng = np.random.default_rng(0)
    for path in paths:
        yield f"good {_column(path)}|{path}", _column(path), path.read_bytes()
    for path in paths:
        data, column = path.read_bytes(), _column(path)
        yield f"{column} cut off|{path}", column, data[: int(len(data) * rng.uniform(0.1, 0.9))]
        kind = "video" if column == "video" else pixels.open_image(data).format
        yield f"{kind} with 512 bytes overwritten|{path}", column, _overwritten(data, rng)
        if column == "image":
            image = pixels.upright(pixels.open_image(data))
            image = Image.fromarray(pixels.shown(image, pixels.fitted(image.size, 4096)))
            yield from ((f"{name}|{path}", column, copy(image)) for name, copy in COPIES.items())
        else:
            yield from ((f"{name}|{path}", column, file) for name, file in _planted_videos(path, rng))


def _planted_videos(path: Path, rng: np.random.Generator) -> Iterator[tuple[str, bytes]]:
    import av

    with av.open(path) as container:
        stream = container.streams.video[0]
        size = {"width": stream.cctx.width // 4 * 2, "height": stream.cctx.height // 4 * 2}
        fps, frames = stream.guessed_rate, [x.to_ndarray(format="rgb24", **size) for x in container.decode(stream)]
    middle = len(frames) // 2
    grain = (rng.normal(0, 3, frames[0].shape) for _ in range(int(3 * fps)))
    frozen = [(frames[middle] + noise).clip(0, 255).astype(np.uint8) for noise in grain]
    yield "video copy, half the size", video_file(frames, fps)
    yield "video of one grainy frame", video_file(frozen, fps)
    yield "video frozen for 3 s", video_file([x[::-1].copy() for x in frames[:middle] + frozen + frames[middle:]], fps)


def _column(path: Path) -> str:
    return "video" if path.suffix.lower() in VIDEO_SUFFIXES else "image"


def filters(folder: Path) -> None:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    with tempfile.TemporaryDirectory() as work:
        store = prepared(Path(work), _planted(paths))
        dropped, cuts = (pq.read_table(store.folder / f"{name}.parquet").to_pylist() for name in ("dropped", "cuts"))
        names = [json.loads(line)["id"] for line in (Path(work) / "documents.jsonl").read_text().splitlines()]
    found = {row["id"]: f"{row['reason']} (cut)" for row in cuts} | {row["id"]: row["reason"] for row in dropped}
    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    for name in names:
        outcomes[name.partition("|")[0]][found.get(name, "kept")] += 1
    for kind, counts in outcomes.items():
        print(f"{kind}: {counts.total()} in all; {', '.join(f'{count} {why}' for why, count in counts.most_common())}")
    for row in (row for row in dropped + cuts if row["id"].startswith("good")):
        print(f"  {row['id']}: {row['reason']}, {row.get('original') or row.get('detail') or row.get('excerpt')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("loader").add_argument("--workers", type=int, default=0)
    commands.add_parser("filters").add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "filters":
        filters(arguments.folder)
    else:
        for name in ("images", "video"):
            print(f"{name}: {loader_rate(arguments.workers, video=name == 'video'):,.0f} patches/s", flush=True)


if __name__ == "__main__":
    main()
