"""Opens a run or an exported folder for inference. Each part is read when it is first asked for."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from k3train.config.model import ModelConfig
from k3train.config.recipe import Recipe
from k3train.config.trained import TrainedConfig
from k3train.data.prepare.tokenizer_files import JSON_FILE, TIKTOKEN_FILE
from k3train.data.store import TokenStore
from k3train.data.vocabulary import Vocabulary
from k3train.errors import require
from k3train.model.pretrained import released_config, released_weights
from k3train.model.released import CONFIG
from k3train.model.stack import K3
from k3train.model.weights import install
from k3train.ops.dispatch import path_for
from k3train.ops.precision import wide_dtype
from k3train.parallel.mesh import pick_device
from k3train.train.checkpoint import open_checkpoint
from k3train.train.saved_weights import longest_row, saved_config, saved_recipe, saved_store, saved_weights
from k3train.train.setup import DTYPES

if TYPE_CHECKING:
    from k3train.data.prepare.tokenizer import Tokenizer


class Trained:
    def __init__(self, settings: TrainedConfig) -> None:
        self.settings, self.folder = settings, Path(settings.run.dir).expanduser()
        exported = (self.folder / CONFIG).exists()
        require(not exported or settings.step is None, f"{self.folder} holds one model, not a run: leave step= out.")
        self.checkpoint = None if exported else open_checkpoint(self.folder, settings.step)
        self.config: ModelConfig = saved_config(self.checkpoint) if self.checkpoint else released_config(self.folder)
        self.device = pick_device(settings.run.device)
        self.dtype = DTYPES.get(settings.precision, torch.bfloat16 if self.device.type == "cuda" else torch.float32)

    @cached_property
    def model(self) -> K3:
        """In evaluation mode, with no gradients."""
        if path_for(self.device, self.dtype) != "reference":
            self.config.check_kernel_limits()
        stored = saved_weights(self.checkpoint) if self.checkpoint else released_weights(self.folder)
        model, wide = K3(self.config), wide_dtype(self.dtype)
        weights = {
            name: torch.empty(declared.shape, dtype=wide if declared.role.wide else self.dtype, device=self.device)
            for name, declared in model.declared.items()
        }
        install(model, weights, self.device, wide)
        for name, tensor in model.state_dict().items():
            stored.fill(tensor, name)
        return model.eval().requires_grad_(False)

    @cached_property
    def recipe(self) -> Recipe | None:
        """An exported folder has none."""
        return saved_recipe(self.checkpoint) if self.checkpoint else None

    @cached_property
    def longest_row(self) -> int | None:
        """The longest that the model was trained on, where that is known."""
        return longest_row(self.checkpoint) if self.checkpoint else self._released("max_position_embeddings")

    @cached_property
    def store(self) -> TokenStore | None:
        """The one that the run was trained on. An exported folder has none."""
        return saved_store(self.checkpoint, self.settings.store) if self.checkpoint else None

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        from k3train.data.prepare.tokenizer import Tokenizer

        if self.store:
            return Tokenizer(self.store.folder / "tokenizer", self.store.end_of_text)
        found = (self.folder / JSON_FILE).exists() or (self.folder / TIKTOKEN_FILE).exists()
        require(found, f"{self.folder} has no tokeniser: copy its {JSON_FILE} or {TIKTOKEN_FILE} there.")
        return Tokenizer(self.folder, self._released("eos_token_id"))

    @property
    def vocabulary(self) -> Vocabulary:
        return (self.store or self.tokenizer).vocabulary

    def _released(self, key: str) -> int | None:
        released = json.loads((self.folder / CONFIG).read_bytes())
        return released.get("text_config", released).get(key)
