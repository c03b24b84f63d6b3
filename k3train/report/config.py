"""The settings of launch/report.py."""

from dataclasses import dataclass, field

from k3train.config.export import SavedRun


@dataclass
class ReportConfig:
    run: SavedRun = field(default_factory=SavedRun)
    output: str | None = None
    """The page to write, or a folder for it; by default `report.html` in `run.dir`."""
    depth: bool | None = None
    """Whether to measure the depth-attention weights; by default if the model is small enough."""
    store: str | None = None
    """The run's token store, if it has moved."""
