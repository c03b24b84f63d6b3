"""The run folder: one job at a time, whose ranks agree, and a record of each launch."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, TokenStore
from k3train.errors import UserError, require
from k3train.files import replace_file, set_aside
from k3train.parallel.group import Group
from k3train.parallel.mesh import Mesh
from k3train.train.checkpoint import Checkpoint, open_checkpoint, saved_steps
from k3train.train.identity import changes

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


def require_same_start(recipe: Recipe) -> None:
    """Resuming ignores `run.init_from`, so another one is meant for a new run, and the old must not pass for that."""
    first, given = next(iter(_launches(Path(recipe.run.dir))), {}), _start(recipe)
    require(
        given in (None, first.get("init_from", given)),
        f"{recipe.run.dir} already holds a run, which did not start from run.init_from={given}: "
        "set another run.dir, or leave run.init_from out to resume it.",
    )


def _start(recipe: Recipe) -> str | None:
    return str(Path(recipe.run.init_from).expanduser()) if recipe.run.init_from else None


def record_launch(recipe: Recipe, resumed: Checkpoint | None, ranks: int) -> None:
    folder, launch = Path(recipe.run.dir), {"time": datetime.now(UTC).isoformat(timespec="seconds"), "ranks": ranks}
    launch |= {"budget": Curriculum(recipe.curriculum.stages).tokens, "after_step": resumed.step if resumed else 0}
    launch |= {"micro_batch": recipe.run.micro_batch, "activations": recipe.run.activations}
    launch["changes"] = changes(resumed.manifest["recipe"], asdict(recipe)) if resumed else []
    launch |= {} if resumed else {"init_from": _start(recipe)}
    if (file := folder / "config.yaml").exists() and not (resumed or (folder / LAUNCHES).exists()):
        print(f"warning: a run writes its own {file.name}, so yours is now {set_aside(file)}.", file=sys.stderr)
    replace_file(folder / LAUNCHES, json.dumps([*(_launches(folder) if resumed else []), launch], indent=1))


def _launches(folder: Path) -> list[dict[str, Any]]:
    try:
        return json.loads((folder / LAUNCHES).read_bytes()) if (folder / LAUNCHES).exists() else []
    except ValueError:
        raise UserError(f"{folder / LAUNCHES} is damaged: delete it. The checkpoints do not need it.") from None
