"""A checkpoint's weights, without the ranks that wrote it: each file's header says where its shards belong."""

import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path

from torch import Tensor

from k3train.config.model import ModelConfig
from k3train.model.stored import Piece, Stored, mapped
from k3train.train.checkpoint import Checkpoint


def saved_config(checkpoint: Checkpoint) -> ModelConfig:
    return ModelConfig(**checkpoint.manifest["recipe"]["model"])


def saved_weights(checkpoint: Checkpoint) -> Stored:
    pieces = defaultdict(list)
    for path in checkpoint.path.glob("*.safetensors"):
        file = mapped(path)
        for name, shard in json.loads(file.metadata()["DCP_SHARDING_INFO"]).items():
            if name.startswith("model."):
                rows, *row_shape = file.get_slice(name).get_shape()
                first_row, width = shard["saved_offsets"][0], math.prod(row_shape)
                piece = Piece(first_row * width, rows * width, partial(_elements, path, name))
                pieces[name.removeprefix("model.")].append(piece)
    return Stored(saved_config(checkpoint), pieces)


def _elements(path: Path, name: str) -> Tensor:
    """Mapped anew for each read, so that what has been read does not stay in this process's memory."""
    return mapped(path).get_tensor(name).view(-1)
