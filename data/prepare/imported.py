"""Reads files that are already tokenised: Megatron's .bin with its .idx, and .npy with or without a header."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from k3train.data.arrays import bounds, groups
from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import File
from k3train.data.vocabulary import Vocabulary
from k3train.errors import UserError, require

TOKEN_FORMATS = ("megatron", "npy")
CHUNK = 1 << 20
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document edges
MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


def read_tokens(file: File, vocabulary: Vocabulary, config: DataConfig) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of documents, as their tokens end to end and each one's count. End-of-text ends a document."""
    path = Path(file.path)
    require(path.is_file() and not file.compression, f"{path} holds tokens: copy it to a local disk, uncompressed.")
    try:
        tokens, edges = _megatron(path) if file.format == "megatron" else _numpy(path, vocabulary, config)
    except (OSError, ValueError, struct.error) as error:
        raise UserError(f"Cannot read the token file {path}: {error}.") from None
    ends = [edges]
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        worst = chunk.min() if chunk.min() < 0 else chunk.max()
        require(
            0 <= worst < vocabulary.size,
            f"{path} holds the token id {worst}, and tokenizer={config.tokenizer} has {vocabulary.size} ids: "
            "name the tokeniser that made the file, and for a file with no header check token_dtype.",
        )
        ends.append(np.flatnonzero(chunk == vocabulary.end_of_text) + start + 1)
    edges = np.unique(np.concatenate(ends))
    sizes = np.diff(edges)
    if file.format == "npy" and len(sizes) == 1 and config.end_of_text is None:
        opening = tokens[: min(len(tokens) - 1, CHUNK)]
        special = opening.compress(vocabulary.token_bytes.take(opening) == 0)
        if len(special) > 1:
            raise UserError(
                f"{path} would be one document, as end-of-text is {vocabulary.end_of_text}. If its special token "
                f"{special[-1]} separates documents, set end_of_text={special[-1]}, or else {vocabulary.end_of_text}."
            )
    for group in groups(sizes, CHUNK):
        batch = tokens[edges[group.start] : edges[group.stop]]
        counts = sizes[group] - (tokens[edges[1:][group] - 1] == vocabulary.end_of_text)
        if counts.any():
            yield batch[: counts[0]] if len(counts) == 1 else batch[batch != vocabulary.end_of_text], counts[counts > 0]


def _megatron(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The index lists sequences, such as sentences, and then which of them start a document."""
    index = path.with_suffix(".idx").read_bytes()
    magic, version, code, sequences, documents = MEGATRON_HEADER.unpack_from(index)
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in MEGATRON_DTYPES:
        raise ValueError("its .idx file is not a version 1 Megatron index of integers")
    if len(index) < MEGATRON_HEADER.size + 12 * sequences + 8 * documents:
        raise ValueError("its .idx file is truncated")
    dtype = np.dtype(MEGATRON_DTYPES[code])
    edges = bounds(np.frombuffer(index, "<i4", sequences, MEGATRON_HEADER.size))
    pointers = np.frombuffer(index, "<i8", sequences, MEGATRON_HEADER.size + 4 * sequences)
    firsts = np.frombuffer(index, "<i8", documents, MEGATRON_HEADER.size + 12 * sequences)
    if not np.array_equal(pointers, edges[:-1] * dtype.itemsize) or ((firsts < 0) | (firsts > sequences)).any():
        raise ValueError("its .idx file contradicts itself")
    if (size := path.stat().st_size) != edges[-1] * dtype.itemsize:
        raise ValueError(f"it has {size} bytes, and its index describes {edges[-1] * dtype.itemsize}")
    return np.memmap(path, dtype, mode="r"), edges[[0, *firsts, -1]]


def _numpy(path: Path, vocabulary: Vocabulary, config: DataConfig) -> tuple[np.ndarray, np.ndarray]:
    if np.fromfile(path, np.uint8, 6).tobytes() == np.lib.format.MAGIC_PREFIX:
        tokens = np.load(path, mmap_mode="r")
        if tokens.dtype.kind not in "iu":
            raise ValueError(f"it holds {tokens.dtype}, not integers")
        row = tokens.shape[-1] if tokens.size > 1 else 1  # no document goes on from one row of a matrix to the next
        return tokens.reshape(-1), np.arange(0, tokens.size + 1, row)
    dtype = np.dtype(config.token_dtype or vocabulary.dtype)
    if path.stat().st_size % dtype.itemsize:
        raise ValueError(f"its size is not a multiple of {dtype.itemsize} bytes, so it is truncated or not {dtype}")
    tokens = np.memmap(path, dtype, mode="r")
    if not config.token_dtype and len(tokens) > 1 and not tokens[1:CHUNK:2].any():
        raise ValueError(f"read as {dtype}, every second token is 0. Set token_dtype")
    return tokens, np.array([0, len(tokens)])
