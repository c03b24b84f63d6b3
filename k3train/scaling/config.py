"""The settings of launch/sweep.py. A sweep's points are all combinations of its lists."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from k3train.config.load import load, locate, take
from k3train.config.multirun import folder_name
from k3train.config.recipe import Recipe
from k3train.errors import require, require_choice


@dataclass
class ForecastConfig:
    times: float | None = None
    """After the fit, forecast a run with this many times the FLOPs of the largest point, and then make it."""
    width: int | None = None
    """That run's width. Unset: the nearest to the law's best size."""
    variants: list[str] = field(default_factory=list)
    """The variants to do this for. Empty: the first."""


@dataclass
class SlurmConfig:
    partition: str | None = None
    """The partition to run in."""
    account: str | None = None
    """The account to charge."""
    time: int = 240
    """Minutes for a job. One that runs out of them is queued again, up to three times."""
    array_parallelism: int = 64
    """The most jobs that run at a time."""
    setup: list[str] = field(default_factory=list)
    """Shell commands to run before each job."""
    options: list[str] = field(default_factory=list)
    """Other options of sbatch, as in `['mem=64G','constraint=h100']`."""


@dataclass
class SweepConfig:
    output: str = ""
    """The sweep's folder. It is `runs/sweep-<name>` unless set."""
    settings: list[str] = field(default_factory=list)
    """Arguments of `pretrain.py` for every point. Those on the command line, such as `data.path=`, are added."""
    variants: list[str] = field(default_factory=lambda: ["k3"])
    """Each is `k3`, `k2`, a YAML file of changes, or settings with spaces between them."""
    baseline: str | None = None
    """The variant that compute multipliers are measured against."""
    widths: list[int] = field(default_factory=list)
    """Places on the size dial. Empty: the model of `recipe=`."""
    budgets: list[float] = field(default_factory=list)
    """Lengths of runs in FLOPs, which make IsoFLOP curves. With no lengths of any kind, the recipe's own is used."""
    tokens: list[float] = field(default_factory=list)
    """Lengths of runs in tokens."""
    ratios: list[float] = field(default_factory=list)
    """Lengths of runs in tokens for each active parameter."""
    token_range: list[float] = field(default_factory=lambda: [0, math.inf])
    """Points with fewer or more tokens are left out."""
    ratio_range: list[float] = field(default_factory=lambda: [0, math.inf])
    """Points with fewer or more tokens for each active parameter are left out."""
    lrs: list[float] = field(default_factory=lambda: [1])
    """Multiples of the learning rate."""
    batches: list[float] = field(default_factory=lambda: [1])
    """Multiples of the batch, rounded to whole rows."""
    seeds: list[int] = field(default_factory=list)
    """Repeats, with other initial weights and another order of the data. Empty: `run.seed`."""
    branch: bool = False
    """Make ladders: points that differ only in length share one run at a stable rate, and each decays off it."""
    warmup_steps: int | None = None
    """The warm-up of every point. Unset: `optim.warmup` of its tokens, or of its ladder's shortest point."""
    passes: float = 1.0
    """The most times that a point may read the data."""
    forecast: ForecastConfig = field(default_factory=ForecastConfig)
    launcher: str = "local"
    """`local`, or `slurm` for a job array with one job for each point or ladder."""
    workers: int | None = None
    """Local points that share a GPU, or the CPU, at a time. Unset: one a GPU, or one a core as memory allows."""
    ranks: int = 1
    """GPUs of one node that train each point together."""
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    checkpoints: bool = True
    """Keep the last checkpoint of each point."""
    dry_run: bool = False
    """Prepare the data, print the cost and stop."""

    def __post_init__(self) -> None:
        require_choice("launcher", self.launcher, "local", "slurm")
        for name in ("budgets", "tokens", "ratios", "lrs", "batches"):
            values = getattr(self, name)
            require(all(0 < value < math.inf for value in values), f"{name}={values} must all be above 0, and finite.")
        for name in ("variants", "lrs", "batches"):
            require(getattr(self, name), f"{name} is empty: list at least one, or leave it out.")
        for name in ("token_range", "ratio_range"):
            ends = getattr(self, name)
            require(len(ends) == 2 and ends[0] <= ends[1], f"{name}={ends} is not a range: write it as [least,most].")
        numbers = {"workers": self.workers, "ranks": self.ranks, "passes": self.passes}
        for name, value in (numbers | {"warmup_steps": self.warmup_steps}).items():
            require(value is None or value > 0, f"{name}={value} must be above 0.")
        times = self.forecast.times
        require(times is None or 1 < times < math.inf, f"forecast.times={times} must be above 1.")
        require(times is None or self.widths, "A forecast needs a law over sizes: add widths=[...].")
        require(len(self.changes) == len(self.variants), f"variants={self.variants} has two of one name: rename one.")
        for variant in self.forecast.variants:
            require_choice("forecast.variants", variant, *self.changes)
        if self.baseline is not None:
            require_choice("baseline", self.baseline, *self.changes)

    @property
    def forecast_variants(self) -> list[str]:
        return self.forecast.variants or list(self.changes)[:1]

    @property
    def changes(self) -> dict[str, list[str]]:
        """The arguments that make each variant, by its name."""
        return {
            folder_name(text if "=" in text else Path(text).stem): text.split() if "=" in text else [f"variant={text}"]
            for text in self.variants
        }


def load_sweep(arguments: Sequence[str]) -> SweepConfig:
    """`sweep=` names a shipped sweep or a YAML file. Arguments that belong to a recipe go to every point."""
    (name,), rest = take(arguments, "sweep")
    sections = "|".join(["recipe", *(section.name for section in fields(Recipe))])
    passed = [argument for argument in rest if re.match(rf"\+*({sections})[.=]", argument)]
    require(name or rest, "No sweep is named: add sweep=tiny, or see --help.")
    require(not take(rest, "run.dir")[0][0], "A sweep names its points' folders itself: use output=, not run.dir=.")
    found = [locate("sweep", name)] if name else []
    own = [argument for argument in rest if argument not in passed]
    config = load(SweepConfig, own, [file for file, _ in found], [folder for _, folder in found])
    config.settings += passed
    require(config.output or name, "output has no value: add output= with a folder for the sweep.")
    config.output = str(Path(config.output or f"runs/sweep-{Path(name).stem}").expanduser().absolute())
    return config
