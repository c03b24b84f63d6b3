"""What makes a launch the same run as its checkpoint: one model, on one stream of data."""

from dataclasses import asdict
from typing import Any

from k3train.config.recipe import Recipe
from k3train.data import Curriculum, Loader, Origin, TokenStore
from k3train.errors import require
from k3train.train.checkpoint import Checkpoint
from k3train.train.saved_weights import saved_recipe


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
    _require_effect(checkpoint, recipe)


def _require_effect(checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Settings that resuming would ignore are meant for a new run, and the old one must not pass for that."""
    before = saved_recipe(checkpoint)
    old, new = ({"optim": asdict(each.optim), "precision": each.precision} for each in (before, recipe))
    changed = changes(old, new)
    require(
        not changed or checkpoint.step < Curriculum(recipe.curriculum.stages).steps,
        f"The run in {recipe.run.dir} has finished, so this would change nothing: {'; '.join(changed)}. "
        "Set another run.dir.",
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
