"""A recipe: everything that one training run is told."""

import re
from dataclasses import dataclass, field
from typing import Any

from k3train.config.activations import Policy
from k3train.config.model import ModelConfig
from k3train.config.optim import OptimConfig
from k3train.data.config import DataConfig, Stage
from k3train.errors import require, require_at_least, require_choice
from k3train.parallel.config import ParallelConfig

AUTO = "auto"
MICRO_BATCH = 32_768


@dataclass
class RunConfig:
    dir: str = ""
    """The run folder. It is `runs/<recipe>` unless set."""
    seed: int = 0
    """Decides the initial weights and the order of the data."""
    init_from: str | None = None
    """Start from the weights of another run, or of a folder in the released format, with the data's tokeniser."""
    stop_step: int | None = None
    """Save and exit after this step. The schedule is unchanged."""
    minutes: float | None = None
    """Save and exit after the step in which this launch passes this much time."""
    skip: list[list[int]] = field(default_factory=list)
    """Ranges of steps, such as `[[1200,1250]]`, whose batches are scored but not trained on."""
    micro_batch: Any = AUTO
    """Tokens that a rank takes in one pass, or its share of a row if that is more. The result is the same. One number,
    or a list with one for each curriculum stage; `auto` is the fastest that fits."""
    activations: Any = AUTO
    """`keep`, `fp8`, `recompute`, `segment` or `segment:TOKENS`, each with or without `+offload`; see
    [long context](long-context.md). One policy, or a list with one for each curriculum stage; `auto` is the fastest
    that fits and leaves the gradients unchanged."""
    check_memory: bool = True
    """Refuse a run that is estimated not to fit. `false` tries it anyway."""
    patches: int = 16_384
    """Patches that the vision tower takes in one pass, or one image's if that is more. The result is the same."""
    device: str = "auto"
    """`cuda`, `cpu`, or `auto` for a GPU if there is one."""
    kernels: bool = True
    """Use the Triton kernels for bf16 on a GPU. `false` runs the reference ops."""
    graphs: bool = True
    """Replay work that runs on the kernels as CUDA graphs."""
    profile: list[int] = field(default_factory=list)
    """Steps to trace, into `traces/` in the run folder."""

    def __post_init__(self) -> None:
        self.activations = _listed(self.activations)
        for policy in self.activations:
            if policy != AUTO:
                Policy.parse(policy)
        sizes = [int(size) if re.fullmatch(r"\d+(_\d+)*", str(size)) else size for size in _listed(self.micro_batch)]
        require(
            all(size == AUTO or (type(size) is int and size > 0) for size in sizes),
            f"run.micro_batch={self.micro_batch} is not a size: use 1 or more, auto, or a list such as [8192,auto].",
        )
        self.micro_batch = sizes[0] if len(sizes) == 1 else sizes
        require_choice("run.device", self.device, "auto", "cpu", "cuda")
        require_at_least(1, "run", self, "patches", *["stop_step"] * (self.stop_step is not None))
        require_at_least(0, "run", self, "seed")
        require(self.minutes is None or self.minutes > 0, f"run.minutes={self.minutes} must be above 0.")
        require(
            all(len(steps) == 2 and steps[0] <= steps[1] for steps in self.skip),
            f"run.skip={self.skip} is not a list of ranges: write it as [[first,last]].",
        )


@dataclass
class CurriculumConfig:
    stages: list[Stage]
    """The stages, in order. Override one as `curriculum.stages.0.tokens=...`."""

    def __post_init__(self) -> None:
        require(self.stages, "curriculum.stages is empty: give at least one stage with a length, tokens and batch.")


@dataclass
class CheckpointConfig:
    every: int = 1000
    """Steps between checkpoints. The last step is always saved."""
    keep: int = 2
    """How many of the newest checkpoints stay on disk. The last of each stage stays too."""
    milestones: list[int] = field(default_factory=list)
    """Other steps to save and keep for good."""

    def __post_init__(self) -> None:
        require_at_least(1, "checkpoint", self, "every", "keep")


@dataclass
class EvalConfig:
    every: int = 1000
    """Steps between measurements of the held-out loss. The last step of each stage is always measured."""
    tokens: int = 1_048_576
    """The most held-out tokens to score. 0 turns evaluation off."""

    def __post_init__(self) -> None:
        require_at_least(1, "eval", self, "every")
        require_at_least(0, "eval", self, "tokens")


@dataclass
class WandbConfig:
    mode: str = "disabled"
    """`disabled`, `offline` or `online`."""
    project: str = "k3train"
    """The Weights & Biases project."""
    group: str | None = None
    """The group that the run's launches appear in. It is the name of the run folder unless set."""

    def __post_init__(self) -> None:
        require_choice("wandb.mode", self.mode, "disabled", "offline", "online")


@dataclass
class Recipe:
    model: ModelConfig
    optim: OptimConfig
    curriculum: CurriculumConfig
    run: RunConfig = field(default_factory=RunConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    precision: str = "auto"
    """`fp64`, `fp32`, `bf16`, `fp8` (large products only), or `auto` for bf16 on a GPU and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, "auto", "fp64", "fp32", "bf16", "fp8")
        stages = len(self.curriculum.stages)
        by_stage = {"parallel.cp": self.parallel.cp, "run.activations": self.run.activations}
        for name, values in (by_stage | {"run.micro_batch": _listed(self.run.micro_batch)}).items():
            require(len(values) in (1, stages), f"{name}={values} does not match the curriculum: give 1 or {stages}.")
        if self.parallel.engine == "deepspeed":
            self._check_deepspeed()
        if any(stage.quantised for stage in self.curriculum.stages):
            self._check_quantised()

    def _check_quantised(self) -> None:
        for name in ("latent" if self.model.latent else "hidden", "expert_width"):
            require(
                (width := getattr(self.model, name)) % 32 == 0,
                f"A quantised stage scales blocks of 32 channels: make model.{name}={width} a multiple of 32.",
            )

    def _check_deepspeed(self) -> None:
        """ZeRO cuts through Muon's blocks, divides its state over all ranks alike, and keeps its masters in fp32."""
        limits = [("optim.kind", self.optim.kind, "adamw")]
        limits += [(f"parallel.{name}", str(getattr(self.parallel, name)), "1") for name in ("pp", "ep", "shard")]
        limits += [("precision", "fp64", "fp32")] * (self.precision == "fp64")
        given = " ".join(f"{name}={value}" for name, value, allowed in limits if value != allowed)
        needed = " ".join(f"{name}={allowed}" for name, value, allowed in limits if value != allowed)
        require(not given, f"parallel.engine=deepspeed cannot do {given}: set {needed}, or parallel.engine=native.")

    @property
    def last_step(self) -> int:
        """Of this launch: the curriculum's, unless `run.stop_step` comes first."""
        steps = sum(stage.steps for stage in self.curriculum.stages)
        return min(self.run.stop_step or steps, steps)

    def cp(self, stage: int) -> int:
        return of_stage(self.parallel.cp, stage)

    def micro_batch(self, stage: int) -> int:
        """Until the planner has settled `auto`, it and `activations` give what suits ample memory."""
        return MICRO_BATCH if (size := of_stage(self.run.micro_batch, stage)) == AUTO else size

    def activations(self, stage: int) -> str:
        return "keep" if (policy := of_stage(self.run.activations, stage)) == AUTO else policy


def of_stage(setting: Any, stage: int) -> Any:
    """From a setting that has one value, or one for each curriculum stage."""
    return (values := _listed(setting))[stage % len(values)]


def _listed(setting: Any) -> list[Any]:
    return setting if isinstance(setting, list) else [setting]
