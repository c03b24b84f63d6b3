"""Everything that the loop asks for: batches, held-out scores, checkpoints and the figures of a step."""

import math
import os
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, Decoder, Loader, TokenStore, held_out_batch, held_out_rows
from k3train.data.processes import usable_cores
from k3train.model.counts import count, count_projector, count_tower
from k3train.optim.schedule import learning_rate
from k3train.parallel.mesh import Mesh
from k3train.train.batches import MicroBatch, Work, stage_batches
from k3train.train.checkpoint import newest_whole
from k3train.train.folder import record_launch, require_same_start
from k3train.train.identity import identity, require_same_run, resumed_loader
from k3train.train.init_from import load_initial
from k3train.train.metrics import Row
from k3train.train.peak import peak_flops
from k3train.train.saving import Saver
from k3train.train.trainer import Outcome, Trainer


class Run:
    """Construction resumes from the folder's newest checkpoint, if it has one."""

    def __init__(self, recipe: Recipe, store: TokenStore, loader: Loader, mesh: Mesh, dtype: torch.dtype) -> None:
        self.recipe, self.store, self.loader, self.mesh, self.dtype = recipe, store, loader, mesh, dtype
        self.folder = Path(recipe.run.dir)
        self.curriculum = Curriculum(recipe.curriculum.stages)
        self.stage_ends = self.curriculum.steps_before[1:]
        self.milestones = {*self.stage_ends, *recipe.checkpoint.milestones}
        self.counts = count(recipe.model)
        self.peak_flops, self.peak_source = peak_flops(mesh.device, dtype)
        self.resumed = newest_whole(self.folder, mesh.world)
        self.resumed_step = self.resumed.step if self.resumed else 0
        if self.resumed:
            require_same_run(self.resumed, recipe, store)
            require_same_start(recipe)
            self.loader = resumed_loader(self.resumed, loader)
        self.decoder = Decoder(_spare_cores(mesh) if store.media else 0)
        self.trainer = Trainer(recipe, mesh, dtype)
        if self.resumed:
            self.resumed.load(self.trainer.state())
            self.trainer.engine.refresh_weights()
        elif recipe.run.init_from:
            load_initial(Path(recipe.run.init_from).expanduser(), self.trainer)
        if mesh.leads:
            record_launch(recipe, self.resumed, mesh.world.size)
        self.saver = Saver(self.folder, self.trainer.state(), mesh.background, recipe.checkpoint, store)

    def lr(self, step: int) -> float | None:
        """None for a step that `run.skip` leaves out."""
        if any(first <= step <= last for first, last in self.recipe.run.skip):
            return None
        return learning_rate(self.recipe.optim, self.curriculum.tokens_through(step) / self.curriculum.tokens)

    def batch(self, step: int) -> list[MicroBatch]:
        index, read = self.curriculum.stage_index(step), partial(self.loader.batch, step)
        return stage_batches(self.recipe, index, self.mesh, read, decoder=self.decoder)

    def row(self, step: int, outcome: Outcome, seconds: float) -> Row:
        index, work = self.curriculum.stage_index(step), outcome.work
        return {
            "step": step,
            "stage": index + 1,
            "tokens": self.curriculum.tokens_through(step),
            "seq_len": self.curriculum.stages[index].length,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": self.lr(step) or 0.0,
            "expert_load": outcome.expert_load,
            "peak_logit": outcome.peak_logit,
            "tokens_per_s": work.tokens / seconds,
            "mfu": self._flops(work) / (seconds * self.peak_flops * self.mesh.world.size),
            **outcome.apart,
            **self._peak_memory(step),
        }

    def _flops(self, work: Work) -> float:
        tower = count_tower(self.recipe.model).flops(work.patches, work.patch_pairs)
        projector = count_projector(self.recipe.model).flops(work.visual_tokens, 0)
        return self.counts.flops(work.tokens, work.pairs) + tower + projector

    def _peak_memory(self, step: int) -> Row:
        """The most bytes on this GPU in the stage so far: a step that replays a graph allocates none."""
        if (device := self.mesh.device).type != "cuda":
            return {}
        peak = torch.cuda.max_memory_allocated(device)
        if step in self.stage_ends:
            torch.cuda.reset_peak_memory_stats(device)
        return {"peak_memory": peak}

    def evaluate(self, step: int) -> Row:
        """Held-out scores at this step's row length, or nothing where there is no held-out text."""
        index = self.curriculum.stage_index(step)
        length, tokens = self.curriculum.stages[index].length, self.recipe.eval.tokens
        if not min(tokens, self.store.held_out_tokens):
            return {}
        read, rows = partial(held_out_batch, self.store, length, tokens), held_out_rows(self.store, length, tokens)
        loss, work = self.trainer.score(stage_batches(self.recipe, index, self.mesh, read, rows, self.decoder))
        return {"val_loss": loss / work.labels, "val_bpb": loss / math.log(2) / max(work.text_bytes, 1)}

    def save(self, step: int) -> None:
        facts = {
            "for_good": step in self.milestones,
            "identity": identity(self.recipe, self.store, step),
            "store": str(self.store.folder.absolute()),
            "placeholder": self.store.media.markers.pad if self.store.media else None,
            "data_origin": self.loader.origin,
            "recipe": asdict(self.recipe),
        }
        self.saver.save(step, facts)


def _spare_cores(mesh: Mesh) -> int:
    """This rank's share of the machine's, less the one that it trains on."""
    return max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", mesh.world.size)) - 1, 0)
