"""A checkpoint's model, recipe and store, without the ranks that wrote it."""

import json
import math
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor

from k3train.config.model import ModelConfig
from k3train.config.recipe import Recipe
from k3train.data.config import SECRET_IN_URI, Stage
from k3train.data.curriculum import Curriculum
from k3train.data.store import TokenStore, is_store
from k3train.errors import UserError, require
from k3train.model.stored import Piece, Stored
from k3train.train.checkpoint import Checkpoint

DTYPES = {"F32": "<f4", "F64": "<f8"}  # of masters and router biases


def saved_recipe(checkpoint: Checkpoint) -> Recipe:
    """Without any URI that holds a secret: a new run refuses one, but a checkpoint must open whatever it holds."""
    settings = OmegaConf.merge(Recipe, checkpoint.manifest["recipe"])
    for location in ("data.path", "data.held_out_path", "data.media.root"):
        if SECRET_IN_URI.match(OmegaConf.select(settings, location) or ""):
            OmegaConf.update(settings, location, None)
    return cast(Recipe, OmegaConf.to_object(settings))


def saved_config(checkpoint: Checkpoint) -> ModelConfig:
    return saved_recipe(checkpoint).model


def saved_stage(checkpoint: Checkpoint) -> Stage:
    """The one in which it was saved."""
    curriculum = Curriculum(saved_recipe(checkpoint).curriculum.stages)
    return curriculum.stages[curriculum.stage_index(checkpoint.step)]


def longest_row(checkpoint: Checkpoint) -> int:
    """Of the stages that the run has reached."""
    return max(length for name, length in checkpoint.manifest["identity"].items() if name.endswith(".length"))


def saved_store(checkpoint: Checkpoint, moved_to: str | None, otherwise: str = "") -> TokenStore:
    """`otherwise` ends the error message with another way out."""
    folder = Path(moved_to or checkpoint.manifest["store"]).expanduser()
    fix = f"set store= to where the run's store is now{otherwise}"
    require(is_store(folder), f"The tokeniser comes from the token store, and {folder} is not one: {fix}.")
    store = TokenStore(folder)
    require(store.fingerprint in checkpoint.manifest["identity"].values(), f"{folder} is not this run's store: {fix}.")
    return store


def saved_weights(checkpoint: Checkpoint) -> Stored:
    """Each file's header says where its shards belong. It is read once: safetensors would parse it for each mapping."""
    pieces = defaultdict(list)
    for path in checkpoint.path.glob("*.safetensors"):
        with path.open("rb") as file:
            header, body = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()
        for name, shard in json.loads(header["__metadata__"]["DCP_SHARDING_INFO"]).items():
            if name.startswith("model."):
                (rows, *row_shape), dtype = header[name]["shape"], DTYPES[header[name]["dtype"]]
                first_row, width = shard["saved_offsets"][0], math.prod(row_shape)
                read = partial(_elements, path, dtype, body + header[name]["data_offsets"][0], rows * width)
                pieces[name.removeprefix("model.")].append(Piece(first_row * width, rows * width, read))
    return Stored(saved_config(checkpoint), pieces)


def _elements(path: Path, dtype: str, offset: int, count: int) -> Tensor:
    """Mapped anew for each read, so that what has been read does not stay in this process's memory."""
    try:
        return torch.from_numpy(np.memmap(path, dtype, "c", offset, count))
    except FileNotFoundError:
        raise UserError(
            f"{path.parent} was pruned meanwhile: take a step that stays, such as a stage's last."
        ) from None
