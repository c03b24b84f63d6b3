"""Builds a token store from input files."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from k3train.data import store
from k3train.data.arrays import bounds
from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import File
from k3train.data.prepare.readers import read
from k3train.data.prepare.split import choose_held_out
from k3train.errors import UserError


def build(files: list[File], config: DataConfig, folder: Path) -> None:
    if config.tokenizer != "bytes":
        raise UserError(f"data.tokenizer={config.tokenizer} is unknown. Use bytes.")
    documents = [document for file in files for document in read(file, config)]
    if not documents:
        raise UserError(f"The data path {config.path} holds no text.")
    texts = [text.encode() for _, _, text in documents]
    names, sources = np.unique([source for _, source, _ in documents], return_inverse=True)
    digests = np.array([hashlib.sha256(text).digest() for text in texts])
    held = choose_held_out(np.array([len(text) + 1 for text in texts]), sources, digests, config.held_out_tokens)
    rows, parts = [], []
    for (name, _, _), source, text, count in zip(documents, sources, texts, held, strict=True):
        cut = len(text) - max(count - 1, 0)
        for part, held_out in ((text[:cut], False), (text[cut:], True)):
            if part:
                rows.append({"id": name, "source": source, "size": len(part) + 1, "held_out": held_out})
                parts += [np.array([256], "<u2"), np.frombuffer(part, np.uint8)]
    np.concatenate([*parts, parts[0]]).tofile(folder / store.TOKENS)
    index = pa.Table.from_pylist(rows, store.INDEX_SCHEMA)
    index = index.set_column(2, "start", [bounds(index["size"].to_numpy())[:-1]])
    with pa.ipc.new_file(str(folder / store.INDEX), index.schema) as writer:
        writer.write(index)
    np.save(folder / store.TOKEN_BYTES, (np.arange(257) < 256).astype(np.int32))
    contents = {name: (folder / name).read_bytes() for name in (store.TOKENS, store.INDEX, store.TOKEN_BYTES)}
    manifest = {
        "version": store.VERSION,
        "fingerprint": hashlib.sha256(b"".join(contents.values())).hexdigest()[:32],
        "dtype": "<u2",
        "vocab_size": 257,
        "end_of_text": 256,
        "sources": names.tolist(),
        "train_tokens": sum(int(row["size"]) for row in rows if not row["held_out"]),
        "held_out_tokens": int(held.sum()),
        "file_sizes": {name: len(content) for name, content in contents.items()},
    }
    (folder / "store.partial").write_text(json.dumps(manifest, indent=2))
    (folder / "store.partial").replace(folder / store.MANIFEST)
