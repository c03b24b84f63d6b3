"""What tests of the model and the trainer share."""

import json
import random
from pathlib import Path

import numpy as np
import torch

from k3train.config.load import load_recipe
from k3train.data import Batch
from k3train.parallel.mesh import Mesh
from k3train.train.batches import micro_batches
from k3train.train.trainer import Trainer

ROOT = Path(__file__).parents[1]
ALONE = Mesh.alone(torch.device("cpu"))


def tiny(*settings):
    return load_recipe(["recipe=k3_tiny", "run.device=cpu", *settings])


def tiny_trainer(*settings, dtype=torch.float64, mesh=ALONE):
    """Weights larger than the usual initial ones, so that every path through the model carries some signal."""
    return Trainer(tiny("model.init_std=0.2", *settings), mesh, dtype)


def draw_documents(*lengths, seed=0):
    """Each has one token more than its length: the last label."""
    generator = np.random.default_rng(seed)
    return [generator.integers(256, size=length + 1) for length in lengths]


def packed(rows, length, most_rows=1000, mesh=ALONE, cp=1):
    """Micro-batches of these rows, each a list of documents."""

    def read(indices):
        tokens, first = np.zeros((2, len(indices), length), np.int32)
        labels, real = np.full_like(tokens, -100), np.zeros_like(tokens, bool)
        for row, index in enumerate(indices):
            start = 0
            for document in rows[index] if index < len(rows) else ():
                span = row, slice(start, start + len(document) - 1)
                tokens[span], labels[span], first[span], real[span] = document[:-1], document[1:], start, True
                start += len(document) - 1
            first[row, start:] = start
        return Batch(tokens, labels, first, real, int(real.sum()))

    return micro_batches(read, len(rows), most_rows, mesh, cp)


def copies(tensors):
    return {name: tensor.clone() for name, tensor in tensors.items()}


def assert_close(actual, expected, limit):
    """Largest error over largest value, tensor by tensor."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert (actual[name] - wanted).abs().max() <= limit * wanted.abs().max(), name


def write_corpus(path):
    generator = random.Random(0)
    words = ["".join(generator.choices("etaoinshrdlu", k=generator.randint(2, 8))) for _ in range(500)]
    texts = (" ".join(generator.choices(words, k=generator.randint(10, 150))) + "." for _ in range(300))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def logged(folder, *names):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [tuple(row.get(name, 0) for name in names) for row in rows] if names else rows
