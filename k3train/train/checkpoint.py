"""Checkpoints: torch's distributed checkpoint in safetensors files, so that loading one never runs code from it."""

import json
import os
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from k3train.errors import UserError, require
from k3train.parallel.mesh import Mesh

VERSION = 1
MANIFEST = "manifest.json"

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # one process is not worth a warning


class Checkpoints:
    """A folder `step-N` appears by one rename, once all of it is on disk."""

    def __init__(self, run_folder: Path, mesh: Mesh) -> None:
        self.folder, self.mesh = run_folder / "checkpoints", mesh

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, step: int, tensors: dict[str, Tensor], facts: dict[str, Any]) -> None:
        import torch.distributed.checkpoint as dcp  # it takes a second, which the first step need not wait for

        partial = self.folder / "partial"
        if self.mesh.leads and partial.exists():
            shutil.rmtree(partial)
        self.mesh.world.collect(None)
        dcp.save(tensors, storage_writer=dcp.HuggingFaceStorageWriter(str(partial), save_distributed=True))
        if self.mesh.leads:
            files = {path.name: path.stat().st_size for path in sorted(partial.iterdir())}
            manifest = {"version": VERSION, "step": step, "files": files, **facts}
            (partial / MANIFEST).write_text(json.dumps(manifest, indent=1))
            _sync(partial / MANIFEST, partial)
            partial.rename(self.path(step))
            _sync(self.folder)

    def prune(self, keep: int, milestones: Collection[int]) -> None:
        for step in self.steps()[:-keep] if self.mesh.leads else ():
            if step not in milestones:
                shutil.rmtree(self.path(step).rename(self.folder / "partial"))  # a kill leaves no half of a step-N

    def manifest(self, step: int) -> dict[str, Any]:
        """The checkpoint's facts, once its files are found whole."""
        path = self.path(step)
        fix = f"Restore it, or move {path} away to resume from the checkpoint before."
        try:
            manifest = json.loads((path / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"{path / MANIFEST} cannot be read ({error}). {fix}") from None
        require(manifest["version"] <= VERSION, f"{path} is from a newer k3train: upgrade to resume it.")
        for name, size in manifest["files"].items():
            file = path / name
            require(file.exists() and file.stat().st_size == size, f"{file} is missing or cut short. {fix}")
        return manifest

    def load(self, step: int, tensors: dict[str, Tensor]) -> None:
        import torch.distributed.checkpoint as dcp

        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(self.path(step))))


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
