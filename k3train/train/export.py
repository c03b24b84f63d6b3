"""Writes a checkpoint as a folder in the released format, holding one released tensor at a time."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

from k3train.config.export import ExportConfig
from k3train.data.prepare.tokenizer import MEDIA_NAMES
from k3train.data.prepare.tokenizer_files import ALPHABET, CONFIG_FILE, JSON_FILE
from k3train.errors import require
from k3train.files import flush_to_disk, writing
from k3train.model import mxfp4
from k3train.model.released import CONFIG, INDEX, Released, layout, write_config
from k3train.model.released_vision import IMAGE_SETTINGS, PREPROCESSOR
from k3train.model.stored import Stored
from k3train.train.checkpoint import Checkpoint, open_checkpoint
from k3train.train.saved_tokenizer import SavedTokenizer, saved_tokenizer
from k3train.train.saved_weights import longest_row, saved_recipe, saved_stage, saved_weights

DTYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}


def export(config: ExportConfig) -> None:
    output = Path(config.output).expanduser().resolve()
    is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
    require(is_free, f"output={config.output} already exists: remove it, or name another folder.")
    checkpoint = open_checkpoint(Path(config.run.dir).expanduser(), config.step)
    stored, experts = saved_weights(checkpoint), _trained_as(checkpoint) if config.experts == "auto" else config.experts
    packed, otherwise = experts == "mxfp4", ", or to none to leave the tokeniser out"
    tokenizer = None if config.store == "none" else saved_tokenizer(checkpoint, config.store, otherwise)
    tokens = tokenizer.end_of_text if tokenizer else None, checkpoint.manifest.get("placeholder")
    settings = write_config(stored.config, longest_row(checkpoint), *tokens, packed)
    for name in ("latent", "expert_width") if packed else ():
        width = getattr(stored.config, name)
        fault = f"MXFP4 needs model.{name} to be a multiple of {mxfp4.GROUP}, and it is {width}"
        require(width % mxfp4.GROUP == 0, f"{fault}: use experts=bf16.")
    with writing(output), _drafted(output) as folder:
        _write_json(folder / CONFIG, settings)
        if stored.config.vision.layers:
            limit = {"in_patch_limit": saved_recipe(checkpoint).data.media.max_patches}
            _write_json(folder / PREPROCESSOR, {"media_proc_cfg": IMAGE_SETTINGS | limit})
        if tokenizer:
            _write_tokenizer(tokenizer, folder, longest_row(checkpoint))
        size = write_weights(stored, folder, packed, config.shard_gb * 1e9)
    print(f"Exported step {checkpoint.step} to {output}: {size / 1e6:,.1f} MB of weights, {experts} experts.")


def _trained_as(checkpoint: Checkpoint) -> str:
    """A quantisation-aware stage trains the rounded experts, and its masters are another model."""
    return "mxfp4" if saved_stage(checkpoint).quantised else "bf16"


def write_weights(stored: Stored, folder: Path, packed: bool, shard_bytes: float) -> int:
    """The safetensors files and their index. Returns the bytes of all tensors."""
    shards: list[list[Entry]] = []
    room = -1.0
    for released in layout(stored.config):
        entry = Entry(released, packed and released.routed)
        if entry.size > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(entry)
        room -= entry.size
    files = {f"model-{number:05}-of-{len(shards):06}.safetensors": shard for number, shard in enumerate(shards, 1)}
    for file, shard in files.items():
        _write_shard(folder / file, shard, stored)
    size = sum(entry.size for shard in shards for entry in shard)
    homes = {name: file for file, shard in files.items() for entry in shard for name in entry.forms}
    _write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": homes})
    return size


class Entry(NamedTuple):
    """A released tensor as the files hold it: itself, or its MXFP4 codes and scales."""

    released: Released
    packed: bool

    @property
    def forms(self) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        name, shape, _ = self.released
        if not self.packed:
            return {name: (self.released.dtype, shape)}
        columns_a_byte = {"packed": 2, "scale": mxfp4.GROUP}
        return {f"{name}_{part}": (torch.uint8, (shape[0], shape[1] // n)) for part, n in columns_a_byte.items()}

    @property
    def size(self) -> int:
        return sum(dtype.itemsize * math.prod(shape) for dtype, shape in self.forms.values())

    def read(self, stored: Stored) -> tuple[Tensor, ...]:
        _, shape, spans = self.released
        tensor = torch.empty(shape, dtype=self.released.dtype)
        for span, part in zip(spans, tensor.view(-1).split([span.size for span in spans]), strict=True):
            stored.fill(part, span.name, span.start)
        return mxfp4.encode(tensor) if self.packed else (tensor,)


def _write_shard(path: Path, entries: list[Entry], stored: Stored) -> None:
    """The header, and then each tensor as it is read. safetensors' own writer needs them all in memory at once."""
    entries = sorted(entries, key=lambda entry: (entry.packed, -entry.released.dtype.itemsize))  # keeps each aligned
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in entries:
        for name, (dtype, shape) in entry.forms.items():
            start, end = end, end + dtype.itemsize * math.prod(shape)
            header[name] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for entry in entries:
            file.writelines(tensor.view(torch.uint8).numpy().data for tensor in entry.read(stored))


def _write_tokenizer(saved: SavedTokenizer, folder: Path, longest: int) -> None:
    if not saved.folder.exists():
        tokenizer = Tokenizer(models.BPE({chr(byte).translate(ALPHABET): byte for byte in range(256)}, merges=[]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
        (folder / JSON_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    else:
        for file in saved.folder.iterdir():
            shutil.copyfile(file, folder / file.name)
    if not (folder / JSON_FILE).exists():
        return
    tokenizer, names = Tokenizer.from_file(str(folder / JSON_FILE)), {saved.end_of_text: "<|endoftext|>"}
    names |= {token: MEDIA_NAMES[kind] for kind, token in saved.markers.items()}
    # The store gave those that the tokeniser lacked the ids after its last.
    lacking = [name for token, name in sorted(names.items()) if not tokenizer.id_to_token(token)]
    if tokenizer.add_special_tokens(lacking):
        (folder / JSON_FILE).write_text(tokenizer.to_str(), encoding="utf-8")
    # The tokeniser's own settings speak of the model that it came from, and leave the rest to that model's type.
    own = json.loads((folder / CONFIG_FILE).read_bytes()) if (folder / CONFIG_FILE).exists() else {}
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    end = tokenizer.id_to_token(saved.end_of_text)
    _write_json(folder / CONFIG_FILE, usual | own | {"bos_token": end, "eos_token": end, "model_max_length": longest})


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


@contextmanager
def _drafted(output: Path) -> Iterator[Path]:
    """A folder that becomes `output` by one rename, once all of it is on disk. The rename replaces no files."""
    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f"{output.name}.partial-", dir=output.parent) as private:
        (draft := Path(private, output.name)).mkdir()  # with the usual permissions, unlike its parent
        yield draft
        flush_to_disk(*draft.iterdir(), draft)
        flush_to_disk(draft.rename(output).parent)
