"""Finds, checks and loads checkpoints. They are JSON and safetensors, so loading one never runs code from it."""

import hashlib
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from torch import Tensor

from k3train.errors import require
from k3train.parallel.group import Group

VERSION = 1
MANIFEST, TOKENIZER = "manifest.json", "tokenizer"
ALONE = Group()

warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")  # one process is not worth a warning


class Checkpoint(NamedTuple):
    path: Path
    step: int
    manifest: dict[str, Any]

    def load(self, tensors: dict[str, Tensor]) -> None:
        """Fill these tensors, however they and the saved ones are sharded."""
        import torch.distributed.checkpoint as dcp  # it takes a second, which a new run need not wait for

        dcp.load(tensors, storage_reader=dcp.HuggingFaceStorageReader(str(self.path)))


def step_folder(run_folder: Path, step: int) -> Path:
    return run_folder / "checkpoints" / f"step-{step}"


def saved_steps(run_folder: Path) -> list[int]:
    names = (path.name.removeprefix("step-") for path in run_folder.glob("checkpoints/step-*"))
    return sorted(int(name) for name in names if name.isdecimal())


def newest_step(run_folder: Path) -> int:
    """0 if nothing is saved."""
    return max(saved_steps(run_folder), default=0)


def checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_64).hexdigest()


def open_checkpoint(run_folder: Path, step: int | None = None, readers: Group | None = ALONE) -> Checkpoint:
    """That step of a run, or else its newest. A checkpoint's own folder will do for the run's.

    `readers` share the checking of its files. With None, only the manifest is checked.
    """
    path, steps = run_folder, saved_steps(run_folder)
    if not (path / MANIFEST).exists():
        require(steps, f"{run_folder} has no checkpoint: name a run folder, or a step-N folder inside one.")
        require(step in (None, *steps), f"{run_folder} has no checkpoint of step {step}: use one of {steps}.")
        path = step_folder(run_folder, step or steps[-1])
    damage = _damage(path, readers)
    require(not damage, f"{damage}: restore it, or use another step.")
    checkpoint = _read(path)
    require(step in (None, checkpoint.step), f"{path} holds step {checkpoint.step}, not {step}: name its run instead.")
    return checkpoint


def newest_whole(run_folder: Path, world: Group) -> Checkpoint | None:
    """What to resume from; None if nothing was ever saved. Newer, damaged ones are named and set aside."""
    damaged: dict[Path, str] = {}
    for step in reversed(world.collect(saved_steps(run_folder))[0]):
        path = step_folder(run_folder, step)
        if damage := _damage(path, world):
            damaged[path] = damage
            continue
        for newer, damage in damaged.items() if world.rank == 0 else ():
            aside = newer.rename(newer.with_name(f"damaged-{newer.name}-{time.time_ns()}"))
            print(f"warning: {damage}. It is now in {aside}, and step {step} is resumed instead.", file=sys.stderr)
        return _read(path)
    require(not damaged, f"No checkpoint is whole: {'; '.join(damaged.values())}. Restore one, or set another run.dir.")
    return None


def _read(path: Path) -> Checkpoint:
    manifest = json.loads((path / MANIFEST).read_bytes())
    return Checkpoint(path, manifest["step"], manifest)


def _damage(path: Path, ranks: Group | None) -> str | None:
    """What is wrong with this checkpoint. The ranks share the reading, and all get one verdict."""
    try:
        found = _first_fault(path, slice(ranks.rank, None, ranks.size) if ranks else slice(0))
    except OSError as error:
        found = f"{error.filename or path} cannot be read ({error.strerror})"
    return next(filter(None, (ranks or ALONE).collect(found)), None)


def _first_fault(path: Path, share: slice) -> str | None:
    try:
        manifest = _read(path).manifest
        sealed = manifest.pop("checksum") == manifest_checksum(manifest)
    except (ValueError, LookupError, TypeError):
        sealed = False
    if not sealed:
        return f"{path / MANIFEST} is truncated or altered"
    version, files = manifest["version"], manifest["files"]
    require(version <= VERSION, f"{path} is in format {version}, from a newer k3train: upgrade to use it.")
    if odd := files.keys() ^ {file.name for file in path.glob("*.safetensors")}:
        return f"{path / min(odd)} {'is missing' if min(odd) in files else 'does not belong there'}"
    files |= manifest.get(TOKENIZER, {}).get("files", {})
    altered = (name for name in sorted(files)[share] if checksum(path / name) != files[name])
    return next((f"{path / name} is truncated or altered" for name in altered), None)


def manifest_checksum(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
