"""The media of one shard. Its tokens are text alone: items are set into them only when the store is assembled."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from k3train.data.media.items import PICTURE, Markers, Picture, pictures_of, placeholders, stamped
from k3train.data.media.pixels import grid_of
from k3train.data.prepare.media.attachments import Attachment, Clip, Loss
from k3train.data.prepare.media.stamps import NAMED, STAMPS, Stamp
from k3train.data.prepare.tokenizer import Tokenizer
from k3train.data.store import read_table, write_table

ITEMS = pa.schema(
    {
        "document": pa.int64(),
        "place": pa.int64(),  # how many of the document's positions come before it
        "header": pa.list_(pa.uint32()),
        "size": pa.int64(),
        "digest": pa.uint64(),
        "sketch": pa.binary(),
        **PICTURE,
    }
)
FILES = pa.schema({"document": pa.int64(), "reason": pa.string(), "detail": pa.string()})
"""Every image and video that was named. One that is lost whole has a reason."""


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "media.bin"

    def items(self) -> pa.Table:
        return read_table(self.folder / "items.arrow") if self.path.exists() else ITEMS.empty_table()

    def files(self) -> pa.Table:
        return read_table(self.folder / "files.arrow") if self.path.exists() else FILES.empty_table()

    def pictures(self, items: pa.Table) -> list[Picture]:
        return pictures_of(items, np.arange(len(items)), stamped(self.path))


class ShelfWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, stack: ExitStack) -> None:
        self.pictures = stack.enter_context(Shelf(folder).path.open("wb"))
        self.table = stack.enter_context(pa.ipc.new_file(str(folder / "items.arrow"), ITEMS))
        self.files: list[dict] = []
        stack.callback(lambda: write_table(folder / "files.arrow", pa.Table.from_pylist(self.files, FILES)))
        self.stamps: list[Stamp] = []
        stack.callback(lambda: write_table(folder / NAMED, pa.Table.from_pylist(self.stamps, STAMPS)))
        self._spell = lru_cache(maxsize=4096)(lambda text: tokenizer.encode(pa.array([text], pa.large_binary()))[0])

    def load(self, attachment: Attachment, document: int) -> tuple[list[dict], list[Loss]]:
        """Writes a file's clips as they come. Returns their rows, which lack a place, and what was left out."""
        rows, losses = [], []
        try:
            for clip in attachment.load():
                if isinstance(clip, Loss):
                    losses.append(clip)
                else:
                    rows.append(self._write(clip, document))
            self.files.append({"document": document})
        except Loss as loss:
            rows, losses = [], [loss]
            self.files.append(
                {"document": document, "reason": loss.reason, "detail": f"{attachment.name}: {loss.detail}"}
            )
        return rows, [Loss(loss.reason, f"{attachment.name}: {loss.detail}") for loss in losses]

    def keep(self, rows: Sequence[dict]) -> None:
        self.table.write(pa.Table.from_pylist(rows, ITEMS))

    def _write(self, clip: Clip, document: int) -> dict:
        header = self._spell(clip.header.encode()) if clip.header else np.zeros(0, np.uint32)
        offset, data = self.pictures.tell(), b"".join(clip.files)
        self.pictures.write(data)
        return {
            "document": document,
            "header": header.tolist(),
            "size": len(header) + len(Markers._fields) - 1 + placeholders(grid_of(clip.frames, clip.size)),
            "digest": xxhash.xxh3_64_intdigest(data),
            "sketch": clip.sketch,
            "offset": offset,
            "files": [len(file) for file in clip.files],
            "is_h264": clip.is_h264,
            "frames": clip.frames,
            "width": clip.size[0],
            "height": clip.size[1],
        }
