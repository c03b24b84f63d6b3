"""Loads a folder in the released Hugging Face format. Only JSON and safetensors are read; none of its code runs."""

import json
from os import PathLike
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from k3train.errors import UserError, require
from k3train.model import mxfp4
from k3train.model.packing import Packing
from k3train.model.released import fill, join, read_config, released_parts
from k3train.model.stack import K3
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
    """The folder's language model, in evaluation mode. Gains, convolutions and biases stay in fp32 or wider."""
    folder, wide = Path(folder), wide_dtype(dtype)
    require((folder / "config.json").is_file(), f"{folder} has no config.json: name a folder in the released format.")
    model = K3(read_config(json.loads((folder / "config.json").read_bytes())))
    weights = {
        name: torch.empty(declared.shape, dtype=wide if declared.role.wide else dtype, device=device)
        for name, declared in model.declared.items()
    }
    install(model, weights, torch.device(device), wide)
    stored = _map_tensors(folder)
    for name, parts in released_parts(model.state_dict(), model.config.mla_heads).items():
        fill(parts, _read(stored, name, join(parts).shape))
    return LanguageModel(model).eval()


def _map_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of the folder, memory-mapped."""
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= load_file(folder / file)
        except (OSError, SafetensorError) as error:
            raise UserError(f"{folder / file} cannot be read ({error}): copy or download it again.") from None
    return {name.removeprefix("language_model."): tensor for name, tensor in tensors.items()}


def _read(stored: dict[str, Tensor], name: str, shape: torch.Size) -> Tensor:
    packed = f"{name}_packed" in stored
    require(packed or name in stored, f"The folder has no tensor {name}, which its config.json calls for.")
    tensor = mxfp4.decode(stored[f"{name}_packed"], stored[f"{name}_scale"]) if packed else stored[name]
    if name.endswith("A_log"):
        tensor = tensor[: shape[0]]  # the release pads it with zeros
    require(tensor.shape == shape, f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}.")
    return tensor
