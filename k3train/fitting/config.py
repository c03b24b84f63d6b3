"""The settings of launch/fit.py."""

from dataclasses import dataclass, field
from typing import Any

from k3train.errors import require, require_choice, require_within


@dataclass
class FitConfig:
    runs: str = "???"
    """A CSV file with the columns `params`, `tokens` and `loss`, or a sweep's folder."""
    output: str = "???"
    """The folder for fit.json, report.html and the plots."""
    budgets: list[float] = field(default_factory=list)
    """FLOPs to find the best size and tokens for; by default 1, 10 and 100 times the largest run's."""
    forecast: list[Any] = field(default_factory=list)
    """Runs to forecast, each as `[params, tokens]`."""
    baseline: str | None = None
    """The variant that the others are compared with; by default the weakest."""
    outliers: str = "drop"
    """`drop` leaves outliers out of the law, and `keep` only names them."""
    leave_out: list[str] = field(default_factory=list)
    """Runs to leave out, by name or by line number."""
    keep: list[str] = field(default_factory=list)
    """Runs that are never dropped as outliers, by name or by line number."""
    draws: int = 1000
    """The number of bootstrap fits."""

    def __post_init__(self) -> None:
        require_choice("outliers", self.outliers, "drop", "keep")
        require_within("draws", self.draws, 200, 20_000)
        for budget in self.budgets:
            require(1 <= budget < 1e40, f"budgets holds {budget}: give FLOPs, as in budgets=[1e18,1e21].")
        for run in self.forecast:
            pair = isinstance(run, list) and len(run) == 2
            require(
                pair and all(isinstance(value, int | float) and 1 <= value < 1e40 for value in run),
                f"forecast holds {run}: give each run's params and tokens, as in forecast=[[1e8,2e9]].",
            )
