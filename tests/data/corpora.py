"""Small made-up corpora and stores for the data tests."""

import importlib
import inspect
import json
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from k3train.data import TokenStore, store
from k3train.data.arrays import bounds
from k3train.data.config import DataConfig
from k3train.data.prepare.build import build, plan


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
    return [token_store.vocabulary.decode(document).decode() for document in token_store.documents(split)]


def numbered_store(folder, sizes, sources=None, held_out=0):
    """A store in which each token is its own position, so a batch shows exactly what was read."""
    edges = bounds(np.asarray(sizes, np.int64))
    names, sources = np.unique(["all"] * len(sizes) if sources is None else sources, return_inverse=True)
    np.arange(edges[-1] + 1, dtype="<u4").tofile(folder / store.TOKENS)
    pieces = pa.repeat(pa.scalar(b"\n", pa.large_binary()), edges[-1] + 1)
    store.write_table(folder / store.VOCABULARY, pa.table({"bytes": pieces}))
    columns = [pa.repeat("", len(sizes)), sources, edges[:-1], np.diff(edges)]
    store.write_table(folder / store.INDEX, pa.table(columns, schema=store.INDEX_SCHEMA))
    manifest = {
        "version": store.VERSION,
        "fingerprint": "",
        "dtype": "<u4",
        "end_of_text": 0,
        "sources": names.tolist(),
        "train_documents": len(sizes) - held_out,
        "train_tokens": int(edges[-1 - held_out]),
        "held_out_tokens": int(edges[-1] - edges[-1 - held_out]),
        "file_sizes": {},
    }
    (folder / store.MANIFEST).write_text(json.dumps(manifest))
    return TokenStore(folder)


def prepared(path, output=None, **settings):
    """Prepares a store beside the input. Nothing is held out unless the settings ask for it."""
    config = DataConfig(**{"path": str(path), "held_out_tokens": 0, **settings})
    output = output or Path(tempfile.mkdtemp(prefix=".store", dir=Path(str(path).removeprefix("file://")).parent))
    build(plan(config), output)
    return TokenStore(output)


def report(token_store):
    return json.loads((token_store.folder / "report.json").read_text())


def dropped(token_store, name="dropped"):
    return pq.read_table(token_store.folder / f"{name}.parquet").to_pylist()


def ideographs(size, seed):
    """About `size` bytes of made-up text in a script without spaces."""
    rng = np.random.default_rng(seed)
    odds = 1 / np.arange(10, 3010)
    characters = 0x4E00 + rng.choice(3000, size // 3, p=odds / odds.sum())
    marks = rng.choice([0, 0xFF0C, 0x3002], len(characters), p=[0.9, 0.07, 0.03])
    return "".join(map(chr, np.where(marks, marks, characters).tolist())) + "。\n"


def source_code(*modules):
    return "".join(inspect.getsource(importlib.import_module(module)) for module in modules)
