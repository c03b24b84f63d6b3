"""Fills a dataclass from YAML files and `setting=value` arguments through Hydra, and words Hydra's errors."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, fields, is_dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import cast, get_args, get_origin

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from k3train.config.dial import dial
from k3train.config.recipe import Recipe
from k3train.errors import UserError, require

RECIPES = Path(__file__).parents[1] / "recipes"
BYTE_ROWS = 272  # the 256 bytes and end-of-text, rounded up to 16
FIXES = {
    "Integer": "Write a whole number in full, such as 1_000_000",
    "ListConfig": "Write a list in brackets, such as [1,2]",
    "subclass": "Give its settings one by one, and only for list items that exist; name shipped files under `defaults`",
}


def load[T](schema: type[T], arguments: Sequence[str], files: Sequence[str] = (), folders: Sequence[Path] = ()) -> T:
    """`files` are YAML files to apply before the arguments, named as Hydra does: relative to a folder."""
    for argument in arguments:
        plain = re.match(r"\+*(?!hydra)[a-z][\w.]*=", argument, re.IGNORECASE)
        require(plain, f"'{argument}' is not a setting: write each as name=value, with no dashes, or see --help.")
    search = [f"file://{folder.absolute()}" for folder in dict.fromkeys((*folders, RECIPES))]
    store = ConfigStore.instance()
    store.store("_schema", schema)
    store.store("_root", {"defaults": ["_schema", *files, "_self_"], "hydra": {"searchpath": search}})
    try:
        with initialize(version_base=None):
            settings = compose("_root", [_quoted(argument) for argument in arguments])
            _require_flat(schema, OmegaConf.to_container(settings))
            return cast(T, OmegaConf.to_object(settings))
    except UserError:
        raise
    except (HydraException, OmegaConfBaseException, YAMLError, ValueError) as error:
        raise UserError(_explain(error, schema)) from None


def load_recipe(arguments: Sequence[str]) -> Recipe:
    """Applies `recipe=`, then the size dial's `width=`, then `variant=`, then the other arguments."""
    (recipe, width, variant), overrides = take(arguments, "recipe", "width", "variant")
    require(recipe or width, f"No recipe is named: add recipe=NAME, with no dashes, and {_choices('recipe')}.")
    layers = [locate("recipe", recipe)] if recipe else []
    if width:
        require(width.isdecimal(), f"width={width} is not a whole number: use one such as 256.")
        vocabulary = {} if recipe else {"vocab": BYTE_ROWS}
        settings = dial(int(width))
        ConfigStore.instance().store("_dial", settings | {"model": vocabulary | settings["model"]})
        layers.append(("_dial", RECIPES))
    layers += [locate("variant", variant)] if variant else []
    if recipe and variant and not layers[0][1].samefile(layers[-1][1]):  # Hydra would take the first that it finds
        twin = layers[0][1] / layers[-1][0]
        require(not twin.exists(), f"variant={variant} has the name of {twin}, beside the recipe: rename one.")
    loaded = load(Recipe, overrides, [file for file, _ in layers], [folder for _, folder in layers])
    name = "-".join(filter(None, (Path(recipe).stem, width and f"width-{width}", Path(variant).stem)))
    loaded.run.dir = os.path.expanduser(loaded.run.dir or f"runs/{name}")  # noqa: PTH111
    return loaded


def take(arguments: Sequence[str], *names: str) -> tuple[list[str], list[str]]:
    """The last value given to each of these names, or an empty one; and the other arguments."""
    values = dict(argument.partition("=")[::2] for argument in arguments)
    return [values.get(name, "") for name in names], [text for text in arguments if text.split("=")[0] not in names]


def locate(kind: str, name: str) -> tuple[str, Path]:
    """A shipped recipe, variant or sweep, or the user's own YAML file: as `load` takes it, with its folder."""
    if name in _shipped(kind):
        return f"{kind}/{name}", RECIPES
    path = Path(name).expanduser()
    require(path.is_file(), f"{kind}={name} is not known: {_choices(kind)}.")
    require(path.suffix == ".yaml", f"{kind}={name} is not a .yaml file: if it is YAML, rename it to {path.stem}.yaml.")
    return path.name, path.parent


def unset_by(variant: str, arguments: Sequence[str]) -> list[str]:
    """The arguments for settings that this variant's file leaves alone."""
    name, folder = locate("variant", variant)
    changed = OmegaConf.load((folder / name).with_suffix(".yaml"))
    found = (OmegaConf.select(changed, argument.lstrip("+").split("=")[0], default={}) for argument in arguments)
    return [argument for argument, value in zip(arguments, found, strict=True) if isinstance(value, Mapping)]


def _shipped(kind: str) -> list[str]:
    return sorted(path.stem for path in (RECIPES / kind).glob("*.yaml"))


def _choices(kind: str) -> str:
    return f"use one of {', '.join(_shipped(kind))}, or the path of a .yaml file"


def _quoted(argument: str) -> str:
    """Hydra's grammar refuses most characters that paths hold, so plain values go in quotes; the schema types them."""
    name, value = argument.lstrip("+").split("=", 1)  # with Hydra's +, a misspelt name would be added and ignored
    if value == "null" or value[:1] + value[-1:] in ("[]", "{}", "''", '""'):
        return f"{name}={value}"
    return f"{name}={QuotedString(value, Quote.single).with_quotes()}"


def _require_flat(kind: object, value: object, name: str = "") -> None:
    """OmegaConf lets a list or a mapping into a list of numbers or names."""
    if kind in (int, float, str):
        require(not isinstance(value, list | dict), f"{name[1:]} holds {value}: write a plain list, such as [1,2].")
    elif isinstance(value, dict):
        for field in _fields(kind):
            _require_flat(field.type, value[field.name], f"{name}.{field.name}")
    elif isinstance(value, list) and get_args(kind):
        for item in value if get_origin(kind) is list else [value]:  # else it is `list[...] | None`
            _require_flat(get_args(kind)[0], item, name)


def _explain(error: BaseException, schema: type) -> str:
    if isinstance(error, UnicodeError):
        return f"A YAML file of settings cannot be read ({error}): save it as UTF-8."
    if "Config group override" in str(error):
        return "model= and curriculum= take the name of a recipe, such as k3_small, or a mapping of settings."
    if isinstance(error, MissingConfigException):
        choices = f"one of {', '.join(error.options)}" if error.options else "a name such as recipe/k3_small"
        return f"{error.missing_cfg_file} is not known: use {choices}."
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read: write a list as [1,2], and a mapping as {{name:value}}."
    while not isinstance(error, OmegaConfBaseException) and (cause := error.__cause__ or error.__context__):
        error = cause
    if not isinstance(error, OmegaConfBaseException):
        return " ".join(str(error).split())
    key = str(error.full_key).replace("[", ".").replace("]", "")
    if isinstance(error, MissingMandatoryValue):
        base = ", or begin your recipe with `defaults: [recipe/k3_small, _self_]`" * (schema is Recipe)
        return f"{key} has no value: add {key}=...{base}"
    if isinstance(error, ConfigAttributeError | ConfigKeyError):
        leaf, siblings = str(error.key), [field.name for field in _fields(error.object_type)]
        if "settings" in siblings and leaf in (field.name for field in fields(Recipe)):
            return f"{key} belongs to a recipe: in a sweep's file, write it as in `settings: [data.path=books]`."
        near = [key.removesuffix(leaf) + name for name in get_close_matches(leaf, siblings, n=1)]
        near = [name for name in _names(schema) if name.endswith(f".{leaf}")] or near
        return f"{key} is not a setting. " + (
            f"Did you mean {near[0]}?" if near else f"Use one of {', '.join(siblings)}."
        )
    problem = str(error).splitlines()[0].rstrip(".")
    fix = next((f" {fix}." for sign, fix in FIXES.items() if sign in problem), "")
    return f"{key or 'A section'} has the wrong form ({problem}).{fix}"


def _names(schema: object) -> Iterator[str]:
    """The dotted name of every setting."""
    for field in _fields(schema):
        yield from [f"{field.name}.{name}" for name in _names(field.type)] or [field.name]


def _fields(schema: object) -> tuple[Field[object], ...]:
    return fields(schema) if is_dataclass(schema) else ()
