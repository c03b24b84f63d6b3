"""Several runs in one process, which then starts Python and loads each kernel once."""

import gc
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from k3train.config.recipe import Recipe
from k3train.errors import UserError, require
from k3train.parallel.mesh import world_size
from k3train.train.checkpoint import newest_step
from k3train.train.loop import pretrain


def in_turn(recipes: Sequence[Recipe]) -> None:
    """A run that was asked to stop ends the series. In one process, a run that fails does not."""
    failed = []
    for recipe in recipes:
        try:
            pretrain(recipe)
            if not reached_end(recipe):
                break
        except UserError as error:
            if world_size() > 1:  # the other ranks may not have met it
                raise
            print(f"error in {recipe.run.dir}: {error}", file=sys.stderr)
            failed.append(recipe.run.dir)
        free_memory()
    require(not failed, f"These runs failed, as said above: {', '.join(failed)}.")


def reached_end(recipe: Recipe) -> bool:
    return newest_step(Path(recipe.run.dir)) >= recipe.last_step


def free_memory() -> None:
    """Of the run that has ended, for the next one and for other processes on the card."""
    gc.collect()
    torch.cuda.empty_cache()
