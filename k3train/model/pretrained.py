"""Loads a folder in the released Hugging Face format. Only JSON and safetensors are read; none of its code runs."""

import json
from collections import defaultdict
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.errors import UserError, require
from k3train.model import mxfp4
from k3train.model.packing import Packing
from k3train.model.released import CONFIG, INDEX, Released, layout, read_config
from k3train.model.stack import K3
from k3train.model.stored import Piece, Stored, mapped
from k3train.model.weights import install
from k3train.ops.linear import linear
from k3train.ops.precision import wide_dtype


class LanguageModel(nn.Module):
    """K3 over a batch of unpacked rows, each one document."""

    def __init__(self, k3: K3) -> None:
        super().__init__()
        self.k3 = k3

    def forward(self, input_ids: Tensor) -> Tensor:
        """Logits [B, T, vocab] for ids [B, T]."""
        require(input_ids.ndim == 2, f"input_ids has shape {list(input_ids.shape)}: pass [batch, tokens].")
        rows, length = input_ids.shape
        residuals = self.k3.residuals(input_ids.flatten(), Packing.of_rows(rows, length, input_ids.device))
        return linear(self.k3.before_head(residuals)[0], self.k3.head).unflatten(0, (rows, length))


def from_pretrained(
    folder: str | PathLike[str], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> LanguageModel:
    """The folder's language model, in evaluation mode. Gains, convolutions and biases stay in fp32 or wider.

    On the meta device, only config.json is read.
    """
    folder, device, wide = Path(folder).expanduser(), torch.device(device), wide_dtype(dtype)
    model = K3(released_config(folder))
    weights = {
        name: torch.empty(declared.shape, dtype=wide if declared.role.wide else dtype, device=device)
        for name, declared in model.declared.items()
    }
    install(model, weights, device, wide)
    if device.type != "meta":
        stored = released_weights(folder)
        for name, tensor in model.state_dict().items():
            stored.fill(tensor, name)
    return LanguageModel(model).eval()


def released_config(folder: Path) -> ModelConfig:
    require((folder / CONFIG).is_file(), f"{folder} has no {CONFIG}: name a folder in the released format.")
    return read_config(_read_json(folder / CONFIG))


def released_weights(folder: Path) -> Stored:
    """Finds every tensor that the config calls for, and reads none yet."""
    config, files = released_config(folder), _Files(folder)
    pieces = defaultdict(list)
    for released in layout(config):
        name, offset = released.name, 0
        found = name in files.homes or {f"{name}_packed", f"{name}_scale"} <= files.homes.keys()
        require(found, f"{folder} has no tensor {name}, which its {CONFIG} calls for.")
        for ours, start, size in released.spans:
            pieces[ours].append(Piece(start, size, partial(files.elements, released, offset)))
            offset += size
    return Stored(config, pieces)


class _Files:
    """The folder's safetensors files. Only the last few stay mapped."""

    def __init__(self, folder: Path) -> None:
        self.open = lru_cache(maxsize=2)(lambda file: mapped(folder / file))
        if (folder / INDEX).exists():
            files = _read_json(folder / INDEX).get("weight_map", {})
        else:
            files = dict.fromkeys(self.open("model.safetensors").keys(), "model.safetensors")
        self.homes = {name.removeprefix("language_model."): (file, name) for name, file in files.items()}

    def tensor(self, name: str) -> Tensor:
        file, name = self.homes[name]
        try:
            return self.open(file).get_tensor(name)
        except SafetensorError:
            raise UserError(f"{file} lacks {name}, which {INDEX} puts there: copy or download both again.") from None

    def elements(self, released: Released, offset: int) -> Tensor:
        """Flattened, from `offset` on."""
        name, shape = released.name, released.shape
        if name in self.homes:
            tensor = self.tensor(name)
        else:
            tensor = mxfp4.decode(self.tensor(f"{name}_packed"), self.tensor(f"{name}_scale"))
        require(tensor.itemsize > 1, f"{name} is in {tensor.dtype}; MXFP4 is the only quantisation that can be read.")
        if name.endswith("A_log"):
            tensor = tensor[: shape[0]]  # the release pads it with zeros
        require(tensor.shape == shape, f"{name} has shape {list(tensor.shape)}, but {CONFIG} calls for {list(shape)}.")
        return tensor.view(-1)[offset:]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}): copy or download it again.") from None
