"""The settings that name a trained model, shared by the commands that run one."""

from dataclasses import dataclass, field

from k3train.errors import require_choice


@dataclass
class TrainedRun:
    dir: str = "???"
    """A run folder, a `step-N` folder inside one, or a folder in the released format."""
    device: str = "auto"
    """`cuda`, `cpu`, or `auto` for a GPU if there is one."""

    def __post_init__(self) -> None:
        require_choice("run.device", self.device, "auto", "cpu", "cuda")


@dataclass
class TrainedConfig:
    run: TrainedRun = field(default_factory=TrainedRun)
    step: int | None = None
    """The checkpoint to take; by default the newest."""
    store: str | None = None
    """The run's token store, if it has moved."""
    precision: str = "auto"
    """`fp64`, `fp32`, `bf16`, or `auto` for bf16 on a GPU and fp32 on a CPU."""

    def __post_init__(self) -> None:
        require_choice("precision", self.precision, "auto", "fp64", "fp32", "bf16")
