"""The settings of launch/evaluate.py."""

from dataclasses import dataclass, field

from k3train.config.trained import TrainedConfig
from k3train.data.config import SHORTEST_TASK, TASKS, DataConfig
from k3train.errors import require, require_choice, require_within

LONGEST = 1 << 22
MOST_TOKENS = 1 << 28
MOST_DEPTHS = 100


@dataclass
class EvaluateConfig(TrainedConfig):
    data: DataConfig = field(default_factory=DataConfig)
    output: str | None = None
    """The folder for the scores and plots. Unset: `evaluations/step-N` in a run, or beside any other folder."""
    tokens: int | None = None
    """The most tokens behind each loss, and behind each task at each length. Unset: the run's `eval.tokens`."""
    length: int | None = None
    """The row length for the losses. Unset: that of the checkpoint's stage."""
    lengths: list[int] | None = None
    """The row lengths for retrieval. Unset: `length`, a quarter of it, and so on."""
    tasks: list[str] | None = None
    """The synthetic tasks. Unset: those in the run's curriculum, or else `needles`."""
    depths: int = 5
    """How many equal stretches a row is divided into, to say where the evidence lay."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within("tokens", self.tokens, 1, MOST_TOKENS)
        require_within("length", self.length, 2, LONGEST)
        require_within("depths", self.depths, 1, MOST_DEPTHS)
        for length in self.lengths or ():
            require_within("lengths", length, SHORTEST_TASK, LONGEST)
        for task in self.tasks or ():
            require_choice("tasks", task, *TASKS)
        require(self.output != "", "output is empty: name a folder.")
        require(
            self.data.tokenizer == DataConfig.tokenizer and self.data.end_of_text is None,
            "The text is read with the model's own tokeniser: leave data.tokenizer and data.end_of_text out.",
        )
