"""The words of `run.activations`: what becomes of a layer's activations between forward and backward."""

import re
from dataclasses import dataclass

from k3train.errors import require

SEGMENT = 32_768  # tokens, where `segment` is given no number
FORM = re.compile(r"(keep|fp8|recompute|segment)(?:(?<=segment):([1-9][0-9]{0,9}))?(\+offload)?")


@dataclass(frozen=True)
class Policy:
    recompute: bool = False  # keep only each layer's input and attention's output, and make the rest again
    segment: int | None = None  # and run each layer this many of a rank's tokens at a time
    fp8: bool = False  # what is kept is rounded to 8 bits
    offload: bool = False  # what is kept waits in the host's memory

    @classmethod
    def parse(cls, text: object) -> "Policy":
        words = FORM.fullmatch("keep+offload" if text == "offload" else str(text))
        require(
            words,
            f"run.activations={text} is not known: use keep, fp8, recompute, segment or segment:TOKENS, "
            "each with or without +offload; or auto.",
        )
        assert words
        kind, tokens, offload = words.groups()
        segment = int(tokens or SEGMENT) if kind == "segment" else None
        return cls(kind in ("recompute", "segment"), segment, kind == "fp8", bool(offload))

    @property
    def replayable(self) -> bool:
        """As a CUDA graph. One cannot own host memory, and needs room that a recomputed micro-batch cannot spare."""
        return not (self.offload or self.recompute)
