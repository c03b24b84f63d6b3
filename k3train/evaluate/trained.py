"""Opens a run or an exported folder for inference. Each part is read when it is first asked for."""

from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from k3train.config.model import ModelConfig
from k3train.config.recipe import Recipe
from k3train.config.trained import TrainedConfig
from k3train.data.config import Stage
from k3train.data.prepare.tokenizer_files import JSON_FILE, TIKTOKEN_FILE
from k3train.data.store import TokenStore
from k3train.errors import UserError, require
from k3train.model.counts import count
from k3train.model.moe import RoutedExperts
from k3train.model.pretrained import filled, released_config, released_setting, released_weights
from k3train.model.released import CONFIG
from k3train.model.stack import K3
from k3train.model.vision import Vision
from k3train.ops.dispatch import path_for
from k3train.ops.mx import FP4, rounded
from k3train.parallel.mesh import pick_device
from k3train.plan.machines import GIB, compute_dtype, this_machine
from k3train.train.checkpoint import open_checkpoint
from k3train.train.saved_tokenizer import released_tokenizer, saved_tokenizer
from k3train.train.saved_weights import longest_row, saved_config, saved_recipe, saved_stage, saved_store, saved_weights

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
        self.dtype = compute_dtype(settings.precision, on_gpu=self.device.type == "cuda")

    @cached_property
    def model(self) -> K3:
        """In evaluation mode, with no gradients."""
        if path_for(self.device, self.dtype) != "reference":
            self.config.check_kernel_limits()
        needed, machine = count(self.config.released).parameters * self.dtype.itemsize, this_machine(self.device)
        require(
            needed < machine.memory,
            f"This model's weights need {needed / GIB:,.0f} GiB, and one {machine.name} has "
            f"{machine.memory / GIB:,.0f}: use a larger device, or an inference engine on the exported folder.",
        )
        model = self._filled(K3(self.config.released))
        if self.stage and self.stage.quantised:  # as training scores it, and as an MXFP4 export computes
            for module in model.modules():
                for stack in module.parameters() if isinstance(module, RoutedExperts) else ():
                    stack.copy_(rounded(stack, FP4))
        return model

    @cached_property
    def vision(self) -> Vision | None:
        return self._filled(Vision(self.config.vision, self.config.hidden)) if self.config.vision.layers else None

    @cached_property
    def recipe(self) -> Recipe | None:
        """An exported folder has none."""
        return saved_recipe(self.checkpoint) if self.checkpoint else None

    @cached_property
    def stage(self) -> Stage | None:
        """The one in which the checkpoint was saved."""
        return saved_stage(self.checkpoint) if self.checkpoint else None

    @cached_property
    def longest_row(self) -> int | None:
        """The longest that the model was trained on, where that is known."""
        if self.checkpoint:
            return longest_row(self.checkpoint)
        return released_setting(self.folder, "max_position_embeddings")

    @cached_property
    def store(self) -> TokenStore | None:
        """The one that the run was trained on. An exported folder has none."""
        return saved_store(self.checkpoint, self.settings.store) if self.checkpoint else None

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        if self.checkpoint:
            return saved_tokenizer(self.checkpoint, self.settings.store).load()
        if saved := released_tokenizer(self.folder):
            return saved.load()
        raise UserError(f"{self.folder} has no tokeniser: copy its {JSON_FILE} or {TIKTOKEN_FILE} there.")

    def _filled[Part: (K3, Vision)](self, part: Part) -> Part:
        read = partial(saved_weights, self.checkpoint) if self.checkpoint else partial(released_weights, self.folder)
        return filled(part, read, self.dtype, self.device).eval().requires_grad_(False)
