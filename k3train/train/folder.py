"""The run folder: one job at a time, and only ever one model on one stream of data."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, TokenStore
from k3train.errors import require
from k3train.parallel.mesh import Mesh


@contextmanager
def claimed(folder: Path, mesh: Mesh) -> Iterator[None]:
    """Create the folder and hold its lock, which the system frees however this process ends."""
    with ExitStack() as stack:
        problem = None
        if mesh.leads:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(stack.enter_context((folder / ".lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"Another job is training in {folder}: stop it, or set another run.dir."
            except OSError as error:
                problem = f"run.dir={folder} cannot be written ({error.strerror}): set another."
        problem = mesh.world.collect(problem)[0]
        require(not problem, str(problem))
        yield


def identity(recipe: Recipe, store: TokenStore, step: int) -> dict[str, Any]:
    """What a run has committed itself to by this step."""
    curriculum = Curriculum(recipe.curriculum.stages)
    facts = {f"model.{name}": value for name, value in asdict(recipe.model).items()}
    facts |= {"run.seed": recipe.run.seed, "the data's fingerprint": store.fingerprint}
    for index, (stage, before) in enumerate(zip(curriculum.stages, curriculum.steps_before, strict=False)):
        if step > before:
            name = f"curriculum.stages.{index}"
            facts |= {f"{name}.length": stage.length, f"{name}.batch": stage.batch}
            facts[f"the steps taken in {name}"] = min(step - before, stage.steps)
    return facts


def require_same_run(saved: dict[str, Any], now: dict[str, Any], folder: Path) -> None:
    changes = [
        f"{name} was {value} and is now {now.get(name)}" for name, value in saved.items() if now.get(name) != value
    ]
    require(
        not changes,
        f"{folder} holds another run: {'; '.join(changes)}. Undo that to resume it (its config.yaml has the settings), "
        "or set another run.dir.",
    )
