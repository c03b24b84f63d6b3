"""The settings of `launch/generate.py`."""

import math
from dataclasses import dataclass

from k3train.config.trained import TrainedConfig
from k3train.errors import require, require_within

CHUNK = 8192  # tokens of a prompt that are read in one pass
MOST_TOKENS = 1 << 24
MOST_CHARACTERS = 1 << 24  # of a prompt: about four times what a million tokens hold


@dataclass
class GenerateConfig(TrainedConfig):
    prompt: str = ""
    """The start of a document, to be continued."""
    prompt_file: str | None = None
    """A UTF-8 file that holds the prompt."""
    tokens: int = 256
    """The most tokens to add. End-of-text stops it sooner."""
    temperature: float = 1.0
    """Divides the logits. 0 always takes the likeliest token."""
    top_k: int = 0
    """Draw only from this many of the likeliest tokens. 0 sets no limit."""
    top_p: float = 0.95
    """Draw only from the fewest tokens that together have this probability."""
    seed: int = 0
    """The same seed and settings give the same text."""
    chunk: int = CHUNK
    """Tokens of the prompt to read in one pass. Fewer need less memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.prompt and self.prompt_file), "Both prompt= and prompt_file= are given: leave one out.")
        require_within("tokens", self.tokens, 1, MOST_TOKENS)
        require_within("chunk", self.chunk, 1, MOST_TOKENS)
        require_within("top_k", self.top_k, 0, MOST_TOKENS)
        require_within("seed", self.seed, 0, 2**63 - 1)
        require(0 <= self.temperature < math.inf, f"temperature={self.temperature} is out of range: use 0 or more.")
        require(0 < self.top_p <= 1, f"top_p={self.top_p} is out of range: use more than 0, and at most 1.")
