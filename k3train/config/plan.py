"""The settings of launch/plan.py, beside those of the recipe."""

from dataclasses import dataclass

from k3train.errors import require, require_within

MOST_GPUS = 1 << 20


@dataclass
class PlanConfig:
    gpus: int = 1
    """How many there are, in nodes of eight."""
    gpu: str = "h100"
    """Their kind."""
    gpu_gib: float | None = None
    """Each one's memory, if it is not the usual for the kind."""
    host_gib: float = 256
    """The host's memory for each GPU."""
    layouts: int = 3
    """How many of the best layouts to list."""

    def __post_init__(self) -> None:
        require_within("gpus", self.gpus, 1, MOST_GPUS)
        require_within("layouts", self.layouts, 0, 20)
        for name in ("gpu_gib", "host_gib"):
            size = getattr(self, name)
            require(size is None or 0 < size < float("inf"), f"{name}={size} is not a size: use a number above 0.")
