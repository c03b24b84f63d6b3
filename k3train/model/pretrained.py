"""Loads a folder in the released Hugging Face format. Only JSON and safetensors are read; none of its code runs."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from k3train.config.model import ModelConfig
from k3train.data.media.pixels import MERGE, PATCH
from k3train.errors import UserError, require
from k3train.model import mxfp4
from k3train.model.packing import Packing
from k3train.model.released import CONFIG, INDEX, LANGUAGE, Released, layout, read_config
from k3train.model.released_vision import PLACEHOLDER
from k3train.model.stack import K3, VISUAL
from k3train.model.stored import Piece, Stored
from k3train.model.vision import Vision
from k3train.model.weights import install
from k3train.ops.linear import linear
from k3train.ops.precision import wide_dtype


class LanguageModel(nn.Module):
    """K3 over a batch of unpacked rows, each one document."""

    def __init__(self, k3: K3, vision: Vision | None = None, placeholder: int | None = None) -> None:
        super().__init__()
        self.k3, self.vision, self.placeholder = k3, vision, placeholder

    def forward(self, input_ids: Tensor, pixel_values: Tensor | None = None, grid_thws: Tensor | None = None) -> Tensor:
        """Logits [B, T, vocab] for ids [B, T].

        Items, given as pixels [patches, 3, 14, 14] and grids [items, 3], fill the placeholders in reading order.
        """
        require(input_ids.ndim == 2, f"input_ids has shape {list(input_ids.shape)}: pass [batch, tokens].")
        require(input_ids.is_meta or (input_ids >= 0).all(), "input_ids has a negative id: pass tokens, not labels.")
        require((pixel_values is None) == (grid_thws is None), "Pass pixel_values and grid_thws together, or neither.")
        (rows, length), tokens, visual = input_ids.shape, input_ids.flatten(), None
        if pixel_values is not None and grid_thws is not None:
            require(self.vision, "This model has no vision tower: leave pixel_values out.")
            require(self.placeholder is not None, f"This model's {CONFIG} has no {PLACEHOLDER}: set it there.")
            tokens = tokens.masked_fill(tokens.eq(cast(int, self.placeholder)), VISUAL)
            visual = self._see(tokens, pixel_values, torch.as_tensor(grid_thws, device="cpu").long())
        residuals = self.k3.residuals(tokens, Packing.of_rows(rows, length, input_ids.device), visual)
        return linear(self.k3.before_head(residuals)[0], self.k3.head).unflatten(0, (rows, length))

    def _see(self, tokens: Tensor, pixels: Tensor, grids: Tensor) -> Tensor | None:
        require(
            grids.shape[1:] == (3,) and (grids > 0).all() and not (grids[:, 1:] % MERGE).any(),
            "grid_thws is not [items, 3]: give each item's frames, and its even numbers of rows and columns.",
        )
        shape, wanted = [int(grids.prod(1).sum()), 3, PATCH, PATCH], int(grids[:, 1:].prod(1).sum()) // MERGE**2
        require(
            list(pixels.shape) == shape and pixels.is_floating_point(),
            f"pixel_values is {pixels.dtype} {list(pixels.shape)}: grid_thws calls for {shape}, scaled to [-1, 1].",
        )
        require(
            (found := int((tokens == VISUAL).sum())) == wanted,
            f"input_ids has {found} placeholders and grid_thws calls for {wanted}: "
            f"repeat token {self.placeholder} rows x columns / 4 times for each item.",
        )
        return self.vision(pixels.to(tokens.device), grids) if self.vision and wanted else None


def from_pretrained(
    folder: str | PathLike[str], dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
) -> LanguageModel:
    """The folder's model, in evaluation mode. Gains, convolutions and biases stay in fp32 or wider.

    On the meta device, only config.json is read.
    """
    folder, device = Path(folder).expanduser(), torch.device(device)
    config, read = released_config(folder), cache(partial(released_weights, folder))
    vision = filled(Vision(config.vision, config.hidden), read, dtype, device) if config.vision.layers else None
    return LanguageModel(filled(K3(config), read, dtype, device), vision, released_setting(folder, PLACEHOLDER)).eval()


def filled[Part: (K3, Vision)](
    part: Part, read: Callable[[], Stored], dtype: torch.dtype, device: torch.device
) -> Part:
    """Gives a new model or tower its storage and its weights. On the meta device, nothing is read."""
    weights = {
        name: torch.empty(declared.shape, dtype=wide_dtype(dtype) if declared.role.wide else dtype, device=device)
        for name, declared in part.declared.items()
    }
    install(part, weights, device, wide_dtype(dtype))
    if device.type != "meta":
        stored = read()
        for name, tensor in part.state_dict().items():
            stored.fill(tensor, name)
    return part


def released_config(folder: Path) -> ModelConfig:
    require((folder / CONFIG).is_file(), f"{folder} has no {CONFIG}: name a folder in the released format.")
    return read_config(_read_json(folder / CONFIG))


def released_setting(folder: Path, key: str) -> Any:
    """From the folder's config.json, where the language model's settings may have a section of their own."""
    settings = _read_json(folder / CONFIG)
    return (settings | settings.get("text_config", {})).get(key)


def released_weights(folder: Path) -> Stored:
    """Finds every tensor that the config calls for, and reads none yet."""
    config, files = released_config(folder), _Files(folder)
    pieces = defaultdict(list)
    for released in layout(config):
        released = released._replace(name=released.name.removeprefix(LANGUAGE))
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
        self.open = lru_cache(maxsize=2)(lambda file: _mapped(folder / file))
        if (folder / INDEX).exists():
            files = _read_json(folder / INDEX).get("weight_map", {})
        else:
            files = dict.fromkeys(self.open("model.safetensors").keys(), "model.safetensors")
        self.homes = {name.removeprefix(LANGUAGE): (file, name) for name, file in files.items()}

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


def _mapped(path: Path) -> safe_open:
    """Its tensors are views of the file, so only the elements that are used come off the disk."""
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(f"{path} cannot be read ({error}): copy or download it again.") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} cannot be read ({error}): copy or download it again.") from None
