"""Sets the items that are kept into the store's tokens, and copies their pictures."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from k3train.data import store
from k3train.data.arrays import bounds, ranges
from k3train.data.media.items import ITEMS_SCHEMA, PICTURE, Markers
from k3train.data.prepare.media.shelf import Shelf
from k3train.data.prepare.tokenizer import MEDIA_NAMES, Tokenizer
from k3train.data.vocabulary import Vocabulary

ITEMS_AT_ONCE = 1 << 10


def with_markers(tokenizer: Tokenizer) -> tuple[Vocabulary, Markers]:
    """The tokeniser's own special tokens for media, or else new ids after its last. No text is encoded as either."""
    vocabulary = tokenizer.vocabulary
    own = {name: token for name, token in tokenizer.special.items() if token != vocabulary.end_of_text}
    missing = [name for name in MEDIA_NAMES.values() if name not in own]
    own |= {name: vocabulary.size + number for number, name in enumerate(missing)}
    pieces = pa.concat_arrays([vocabulary.pieces, pa.array([b""] * len(missing), pa.large_binary())])
    return Vocabulary(pieces, vocabulary.end_of_text), Markers(**{k: own[name] for k, name in MEDIA_NAMES.items()})


class Weaver:
    def __init__(self, folder: Path, markers: Markers, stack: ExitStack) -> None:
        self.markers, self.digest = markers, xxhash.xxh3_128(repr(tuple(markers)).encode())
        self.pictures = stack.enter_context((folder / store.PICTURES).open("wb"))
        self.table = stack.enter_context(pa.ipc.new_file(str(folder / store.ITEMS), ITEMS_SCHEMA))

    def weave(self, shelf: Shelf, text: Iterator[np.ndarray], sizes: np.ndarray, position: int) -> Iterator[np.ndarray]:
        """`text` has `sizes` positions of each of the shelf's documents, and goes into the store from `position`."""
        items = shelf.items()
        items = items.filter(sizes[items["document"].to_numpy()] > 0)
        places = bounds(sizes)[items["document"].to_numpy()] + items["place"].to_numpy()
        self._copy(shelf, items, position + places + bounds(items["size"].to_numpy())[:-1])
        done = low = 0
        for chunk in text:
            high, rest = low + len(chunk), low
            while (stop := min(int(places.searchsorted(high, side="right")), done + ITEMS_AT_ONCE)) > done:
                inside = places[done:stop]
                yield self._set_in(chunk[rest - low : inside[-1] - low], inside - rest, items[done:stop])
                done, rest = stop, int(inside[-1])
            yield chunk[rest - low :]
            low = high

    def _set_in(self, text: np.ndarray, places: np.ndarray, items: pa.Table) -> np.ndarray:
        sizes, headers = items["size"].to_numpy(), items["header"].combine_chunks()
        edges, lengths = bounds(sizes), headers.value_lengths().to_numpy()
        tokens = np.full(edges[-1], self.markers.pad, np.uint32)
        tokens[edges[:-1]], tokens[edges[1:] - 1] = self.markers.begin, self.markers.end
        tokens[ranges(edges[:-1] + 1, lengths)] = headers.flatten().to_numpy()
        tokens[edges[:-1] + 1 + lengths] = self.markers.content
        return np.insert(text.astype(np.uint32), np.repeat(places, sizes), tokens)

    def _copy(self, shelf: Shelf, items: pa.Table, starts: np.ndarray) -> None:
        if not len(items):
            return
        sizes, first = np.array([sum(files) for files in items["files"].to_pylist()]), self.pictures.tell()
        with shelf.path.open("rb") as file:
            for offset, size in zip(items["offset"].to_pylist(), sizes.tolist(), strict=True):
                file.seek(offset)
                self.pictures.write(data := file.read(size))
                self.digest.update(data)
        columns = {name: items[name] for name in ("size", *PICTURE)}
        columns |= {"start": starts, "offset": first + bounds(sizes)[:-1]}
        self.table.write(pa.table(columns, schema=ITEMS_SCHEMA).combine_chunks())
