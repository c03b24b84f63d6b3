"""The run folder: one job at a time, only ever one model on one stream of data, and a record of each launch."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, Loader, Origin, TokenStore
from k3train.errors import UserError, require
from k3train.files import replace_file
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.train.checkpoint import Checkpoint, open_checkpoint, saved_steps
from k3train.train.saved_weights import saved_recipe

LAUNCHES = "launches.json"


@contextmanager
def claimed(folder: Path, mesh: Mesh) -> Iterator[None]:
    """Create the folder and hold its lock, which the system frees however this process ends."""
    with ExitStack() as stack:
        lock, token, problem = folder / ".lock", uuid4().hex, None
        if mesh.leads:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(held := stack.enter_context(lock.open("ab", buffering=0)), fcntl.LOCK_EX | fcntl.LOCK_NB)
                held.truncate(0)
                held.write(token.encode())
                os.fsync(held)
            except BlockingIOError:
                problem = f"Another job is training in {folder}: stop it, or set another run.dir."
            except OSError as error:
                problem = f"run.dir={folder} cannot be written ({error.strerror}): set another."
        token, problem = mesh.world.collect((token, problem))[0]
        require(not problem, str(problem))
        # NFS frees a process's lock when it closes any handle of the file, so the leader does not read it.
        shared = mesh.world.collect(mesh.leads or (lock.exists() and lock.read_text() == token))
        require(all(shared), f"The ranks do not all see one {folder}: put run.dir on a shared file system.")
        yield


def require_agreement(recipe: Recipe, store: TokenStore, world: Group) -> None:
    """Each rank read its own arguments and found its own data."""
    mine = asdict(recipe) | {"the fingerprint of the data": store.fingerprint}
    for rank, changed in enumerate(world.collect(changes(world.collect(mine)[0], mine))):
        fix = "Give every rank the same settings, and one prepared store as data.path."
        require(not changed, f"Rank {rank} differs from rank 0: {'; '.join(changed)}. {fix}")


def identity(recipe: Recipe, store: TokenStore, step: int) -> dict[str, Any]:
    """What a run has committed itself to by this step."""
    curriculum = Curriculum(recipe.curriculum.stages)
    facts = {f"model.{name}": value for name, value in asdict(recipe.model).items()}
    facts |= {"run.seed": recipe.run.seed, "the fingerprint of the data and its tokeniser": store.fingerprint}
    facts["optim.kind"] = recipe.optim.kind
    facts["run.skip so far"] = [[first, min(last, step)] for first, last in recipe.run.skip if first <= step]
    facts["the set of row lengths, which orders the data,"] = sorted({stage.length for stage in curriculum.stages})
    for index, (stage, before) in enumerate(zip(curriculum.stages, curriculum.steps_before, strict=False)):
        if step > before:
            name = f"curriculum.stages.{index}"
            fixed = asdict(stage).keys() - {"tokens"} if step > before + stage.steps else {"length", "batch"}
            facts |= {f"{name}.{key}": value for key, value in asdict(stage).items() if key in fixed}
            facts[f"the steps taken in {name}"] = min(step - before, stage.steps)
    return facts


def require_same_run(checkpoint: Checkpoint, recipe: Recipe, store: TokenStore) -> None:
    # A setting that came after the checkpoint was written had its default.
    saved = identity(saved_recipe(checkpoint), store, checkpoint.step) | checkpoint.manifest["identity"]
    now = identity(recipe, store, checkpoint.step)
    require(
        not (changed := changes(saved, {name: now.get(name) for name in saved})),
        f"{checkpoint.path} is of another run: {'; '.join(changed)}. Undo that to resume it (config.yaml has its "
        f"settings, and its data was {checkpoint.manifest['store']}), or set another run.dir.",
    )


def resumed_loader(checkpoint: Checkpoint, loader: Loader) -> Loader:
    """A new budget or mixture would lay the stage under way out afresh, so it then reads on from what was used."""
    before = Curriculum(saved_recipe(checkpoint).curriculum.stages)
    index, origin = before.stage_index(checkpoint.step), Origin(*checkpoint.manifest["data_origin"])
    if before.stages[index] != loader.curriculum.stages[index]:
        origin = Loader(loader.store, before, loader.seed, origin).origin_after(checkpoint.step)
    return Loader(loader.store, loader.curriculum, loader.seed, origin) if origin.step else loader


def changes(old: Any, new: Any, name: str = "") -> list[str]:
    """A sentence for each setting that differs. One that the old ones lack came with a later release."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old if key in new for line in changes(old[key], new[key], f"{name}.{key}".lstrip("."))]
    return [] if old == new else [f"{name} was {old} and is now {new}"]


def first_budget(recipe: Recipe) -> int:
    """The tokens that the run first asked for. They size the built-in corpus, which a longer budget must not change."""
    folder = Path(recipe.run.dir)
    launches = _launches(folder) if saved_steps(folder) else []
    return launches[0]["budget"] if launches else Curriculum(recipe.curriculum.stages).tokens


def recorded_store(recipe: Recipe) -> Path | None:
    """The store that the run's newest checkpoint was trained on."""
    folder = Path(recipe.run.dir)
    for step in reversed(saved_steps(folder)):
        with suppress(UserError):  # resuming reports a damaged checkpoint
            return Path(open_checkpoint(folder, step, readers=None).manifest["store"])
    return None


def record_launch(recipe: Recipe, resumed: Checkpoint | None, ranks: int) -> None:
    folder, launch = Path(recipe.run.dir), {"time": datetime.now(UTC).isoformat(timespec="seconds"), "ranks": ranks}
    launch |= {"budget": Curriculum(recipe.curriculum.stages).tokens, "after_step": resumed.step if resumed else 0}
    launch |= {"micro_batch": recipe.run.micro_batch, "activations": recipe.run.activations}
    launch["changes"] = changes(resumed.manifest["recipe"], asdict(recipe)) if resumed else []
    replace_file(folder / LAUNCHES, json.dumps([*(_launches(folder) if resumed else []), launch], indent=1))


def _launches(folder: Path) -> list[dict[str, Any]]:
    try:
        return json.loads((folder / LAUNCHES).read_bytes()) if (folder / LAUNCHES).exists() else []
    except ValueError:
        raise UserError(f"{folder / LAUNCHES} is damaged: delete it. The checkpoints do not need it.") from None
