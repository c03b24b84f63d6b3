"""Hydra's `--multirun`: one recipe for each combination of the values that its arguments list."""

import math
import re
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from k3train.config.load import load_recipe
from k3train.config.recipe import Recipe
from k3train.errors import require

FLAGS = {"-m", "--multirun"}
MOST_RUNS = 1000


def load_multirun(arguments: Sequence[str]) -> list[Recipe]:
    """Each run's folder lies inside `run.dir` and is named after its values, so the same command resumes them all."""
    choices = [_choices(argument) for argument in arguments if argument not in FLAGS]
    swept, recipes = [index for index, values in enumerate(choices) if len(values) > 1], {}
    require(math.prod(map(len, choices)) <= MOST_RUNS, f"These values make over {MOST_RUNS:,} runs: list fewer.")
    for chosen in dict.fromkeys(product(*choices)):
        recipe = load_recipe(chosen)
        recipe.run.dir = str(Path(recipe.run.dir, ",".join(folder_name(chosen[index]) for index in swept)))
        require(recipe.run.dir not in recipes, f"Two runs would share {recipe.run.dir}: list them in two commands.")
        recipes[recipe.run.dir] = recipe
    return list(recipes.values())


def folder_name(text: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", text).lstrip("_.=+-")


def _choices(argument: str) -> list[str]:
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:  # a plain value, such as a path, that Hydra's grammar does not take
        return [argument]
    if not override.is_sweep_override():
        return [argument]
    require(override.is_discrete_sweep(), f"{argument} lists no values: write them as 1,2,4 or range(1,5).")
    return [f"{override.key_or_group}={value}" for value in islice(override.sweep_string_iterator(), MOST_RUNS + 1)]
