"""Saves checkpoints while training goes on: the state is copied to the host, and a thread writes it."""

import json
import shutil
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor

from k3train.config.recipe import CheckpointConfig
from k3train.data.store import TokenStore
from k3train.errors import UserError
from k3train.files import flush_to_disk
from k3train.parallel.group import Group
from k3train.train.checkpoint import (
    MANIFEST,
    TOKENIZER,
    VERSION,
    checksum,
    manifest_checksum,
    open_checkpoint,
    saved_steps,
    step_folder,
)
from k3train.train.rows import Rows
from k3train.train.saved_tokenizer import SavedTokenizer


class Saver:
    def __init__(
        self, run_folder: Path, state: dict[str, Tensor], group: Group, config: CheckpointConfig, store: TokenStore
    ) -> None:
        """`group` must serve nothing else."""
        self.run_folder, self.state, self.group, self.config = run_folder, state, group, config
        self.parts = {name: x.to_local() if isinstance(x, DTensor | Rows) else x for name, x in state.items()}
        self.copies: dict[str, Tensor] = {}
        self.files, self.facts = _tokenizer_of(store)  # now, as the store may be gone by the first save
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] = self.thread.submit(self._reserve)

    def _reserve(self) -> None:
        """Pinning memory takes seconds, so it is done while the first step compiles."""
        self.copies = {name: torch.empty_like(x, device="cpu", pin_memory=x.is_cuda) for name, x in self.parts.items()}

    def save(self, step: int, facts: dict[str, Any]) -> None:
        """Waits only for the save before, and for the copy."""
        self.wait()
        for name, part in self.parts.items():
            self.copies[name].copy_(part)
        self.pending = self.thread.submit(self._write, step, facts)

    def wait(self) -> None:
        self.pending.result()

    def raise_if_failed(self) -> None:
        if self.pending.done():
            self.wait()

    def _write(self, step: int, facts: dict[str, Any]) -> None:
        folder = step_folder(self.run_folder, step)
        writer = ShardWriter(folder, self.copies, self.files, {"version": VERSION, "step": step} | facts | self.facts)
        try:
            dcp.save(self.state, storage_writer=writer, process_group=self.group.handle, no_dist=self.group.size == 1)
        except dcp.CheckpointException as error:  # it is not an Exception, and all ranks get it
            shutil.rmtree(writer.partial, ignore_errors=True)
            cause = next(iter(error.failures.values()))[0]
            raise UserError(f"{folder} could not be saved: {cause}. Earlier checkpoints are whole.") from None
        for newer, old in enumerate(reversed(saved_steps(self.run_folder))) if self.group.rank == 0 else ():
            if newer >= self.config.keep and old not in self.config.milestones:
                _prune(step_folder(self.run_folder, old), newer)


def _tokenizer_of(store: TokenStore) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Its files, and its entry in the manifest."""
    folder, end_of_text, markers = SavedTokenizer.of(store)
    files = {f"{TOKENIZER}/{file.name}": file.read_bytes() for file in sorted(folder.glob("*"))}
    checksums = {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
    return files, {TOKENIZER: {"end_of_text": end_of_text, "markers": markers, "files": checksums}}


def _prune(folder: Path, newer: int) -> None:
    """The launch that saved it must agree, or one setting left out of a resume would cost a run its history.

    A link is the user's own. Anything else is renamed first, so that a kill leaves no half of a step-N.
    """
    try:
        saved = None if folder.is_symlink() else open_checkpoint(folder, readers=None).manifest
        if saved and not saved["for_good"] and newer >= saved["recipe"]["checkpoint"]["keep"]:
            folder.rename(folder.with_name(f"pruned-{folder.name}"))
        for pruned in folder.parent.glob("pruned-step-*"):
            shutil.rmtree(pruned)
    except (OSError, UserError) as error:
        print(f"warning: {folder} could not be pruned: {error}", file=sys.stderr)


class ShardWriter(dcp.FileSystemWriter):
    """Writes what torch's `HuggingFaceStorageReader` reads. torch's own writer builds each file in memory and holds the
    interpreter's lock meanwhile, which stalls training. The folder gets its name by one rename, once it is all on disk.
    """

    def __init__(
        self, folder: Path, copies: dict[str, Tensor], files: dict[str, bytes], manifest: dict[str, Any]
    ) -> None:
        self.folder, self.partial = folder, folder.with_name("partial")
        self.copies, self.files, self.manifest = copies, files, manifest
        super().__init__(self.partial)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        shutil.rmtree(self.partial, ignore_errors=True)
        self.partial.mkdir(parents=True)
        return [replace(plan, storage_data=f"rank-{rank:05}.safetensors") for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[WriteResult]]:
        items = [item.index for item in plan.items if self.copies[item.index.fqn].numel()]
        offsets = {index.fqn: {"saved_offsets": index.offset} for index in items}
        file = self.partial / plan.storage_data
        if items:
            save_file({name: self.copies[name] for name in offsets}, file, {"DCP_SHARDING_INFO": json.dumps(offsets)})
            file.chmod(self.partial.stat().st_mode & 0o666)  # safetensors leaves it private
            flush_to_disk(file)
        done: torch.futures.Future[list[WriteResult]] = torch.futures.Future()
        done.set_result([WriteResult(index, file.stat().st_size, (file.name, checksum(file))) for index in items[:1]])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        for name, content in self.files.items():
            (file := self.partial / name).parent.mkdir(exist_ok=True)
            file.write_bytes(content)
            flush_to_disk(file, file.parent)
        manifest = self.manifest | {"files": dict(result.storage_data for rank in results for result in rank)}
        (self.partial / MANIFEST).write_text(json.dumps(manifest | {"checksum": manifest_checksum(manifest)}, indent=1))
        flush_to_disk(self.partial / MANIFEST, self.partial, *self.folder.parents[1].glob("metrics.jsonl"))
        flush_to_disk(self.partial.rename(self.folder).parent)
