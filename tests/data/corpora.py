"""Small made-up corpora and stores for the data tests."""

import json
from functools import cache

import numpy as np
import pyarrow as pa

from k3train.data import TokenStore, store
from k3train.data.arrays import bounds


@cache
def _words():
    rng = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlucmfwypvbg"))
    odds = 1 / np.arange(3, 3 + len(letters))
    return np.array(["".join(rng.choice(letters, rng.integers(2, 9), p=odds / odds.sum())) for _ in range(5000)])


def prose(size, seed):
    """About `size` bytes of made-up sentences, unrelated to those of any other seed."""
    rng = np.random.default_rng(seed)
    odds = 1 / np.arange(5, 5 + len(_words()))
    words = rng.choice(_words(), size // 6 + 1, p=odds / odds.sum())
    ends = rng.choice([" ", ", ", ". ", ".\n"], len(words), p=[0.85, 0.06, 0.05, 0.04])
    return "".join(np.char.add(words, ends).tolist()).rstrip(" ,.\n") + ".\n"


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"text": record} if isinstance(record, str) else record) + "\n" for record in records)
    path.write_text("".join(lines))
    return path


def texts(token_store, split="train"):
    """The documents of a store of byte tokens."""
    return [document.astype(np.uint8).tobytes().decode() for document in token_store.documents(split)]


def numbered_store(folder, sizes, sources=None, held_out=None):
    """A store in which each token is its own position, so a batch shows exactly what was read."""
    sizes = np.asarray(sizes, np.int64)
    names, sources = np.unique(["all"] * len(sizes) if sources is None else sources, return_inverse=True)
    held_out = np.zeros(len(sizes), bool) if held_out is None else np.asarray(held_out)
    count = int(sizes.sum()) + 1
    np.arange(count, dtype="<u4").tofile(folder / store.TOKENS)
    np.save(folder / store.TOKEN_BYTES, np.ones(count, np.int8))
    index = pa.table(
        [pa.repeat("", len(sizes)), sources, bounds(sizes)[:-1], sizes, held_out], schema=store.INDEX_SCHEMA
    )
    with pa.ipc.new_file(str(folder / store.INDEX), index.schema) as writer:
        writer.write(index)
    manifest = {
        "version": store.VERSION,
        "fingerprint": "",
        "dtype": "<u4",
        "vocab_size": count,
        "end_of_text": 0,
        "sources": names.tolist(),
        "train_tokens": int(sizes[~held_out].sum()),
        "held_out_tokens": int(sizes[held_out].sum()),
        "file_sizes": {},
    }
    (folder / store.MANIFEST).write_text(json.dumps(manifest))
    return TokenStore(folder)
