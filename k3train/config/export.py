"""The settings of launch/export.py."""

from dataclasses import dataclass, field

from k3train.errors import require, require_choice


@dataclass
class SavedRun:
    dir: str = "???"
    """A run folder, or a `step-N` folder inside one."""


@dataclass
class ExportConfig:
    run: SavedRun = field(default_factory=SavedRun)
    output: str = "???"
    """The folder to make. It must be new or empty."""
    step: int | None = None
    """The checkpoint to take; by default the newest."""
    experts: str = "auto"
    """How the routed experts are stored: `bf16`, `mxfp4`, or `auto` for the form that they were last trained in."""
    shard_gb: float = 5.0
    """The most gigabytes of tensors in one file, unless a single tensor is larger."""
    store: str | None = None
    """The run's token store, for a checkpoint with no copy of its tokeniser. `none` leaves the tokeniser out."""

    def __post_init__(self) -> None:
        require_choice("experts", self.experts, "auto", "bf16", "mxfp4")
        require(self.shard_gb > 0, f"shard_gb={self.shard_gb} is too small: use a positive number.")
