"""The layout: how the ranks divide the model, the batch and the rows."""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from k3train.errors import UserError, require, require_at_least, require_choice, require_within


@dataclass
class ParallelConfig:
    pp: int = 1
    """Pipeline ranks, which divide the layers. Data and context parallelism take the other ranks."""
    interleave: int = 1
    """Pipeline stages on each pipeline rank: 1 is 1F1B, more is interleaved 1F1B."""
    cp: Any = 1
    """Context ranks, which divide each row: one number, or a list with one for each curriculum stage."""
    ep: int = 1
    """Expert ranks, which divide the routed experts. They are taken from the data and context ranks."""
    shard: int = 1
    """Data and context ranks that share one copy of the weights (FSDP2): 1 replicates, 0 shards over all of them."""
    balanced: bool = True
    """Lend experts between expert ranks, so that each computes equally many pairs."""
    transport: str = "collective"
    """How tokens reach their experts: `collective`, or `symmetric` memory between the GPUs of one node."""
    engine: str = "native"
    """`native`, or `deepspeed`: ZeRO over the data and context ranks, with `optim.kind=adamw`."""
    zero: int | None = None
    """DeepSpeed's stage: 1 divides the optimiser's state, and 2 the gradients too. It is 2 unless set."""
    offload: bool = False
    """Have DeepSpeed keep the optimiser's state on the host, where the update then runs."""
    timeout: float = 600.0
    """Seconds that any group waits for a rank."""

    def __post_init__(self) -> None:
        sizes = self.cp if isinstance(self.cp, list) else [self.cp]
        require(
            sizes and all(str(size).isdecimal() and int(size) for size in sizes),
            f"parallel.cp={self.cp} is not a size: use a number from 1, or a list such as [1,1,2,8].",
        )
        self.cp = [int(size) for size in sizes]
        require_at_least(1, "parallel", self, "pp", "interleave", "ep")
        require_within("parallel.timeout", self.timeout, 1, 10**9)
        require_at_least(0, "parallel", self, "shard")
        require_choice("parallel.transport", self.transport, "collective", "symmetric")
        require_choice("parallel.engine", self.engine, "native", "deepspeed")
        require(self.zero in (None, 1, 2), f"parallel.zero={self.zero} is not offered: use 1 or 2, or parallel.shard.")
        require(
            self.engine == "deepspeed" or not (self.zero or self.offload),
            "parallel.zero and parallel.offload are DeepSpeed's: add parallel.engine=deepspeed, or use parallel.shard.",
        )
        self.zero = (self.zero or 2) if self.engine == "deepspeed" else None

    def shards(self, ranks: int) -> int:
        return self.shard or ranks // self.pp

    def check(self, ranks: int, layers: int, experts: int, suggest: bool = True) -> None:
        """Refuse a layout that these ranks and this model do not allow, and name the nearest that they do."""
        if not (problem := self._problem(ranks, layers, experts)):
            return
        require(suggest, f"{problem}.")
        divisors = [size for size in range(1, ranks + 1) if ranks % size == 0] if self.engine == "native" else [1]
        candidates = (self._nearest_with(pp, ep, ranks, layers) for pp, ep in product(divisors, divisors))
        working = [layout for layout in candidates if not layout._problem(ranks, layers, experts)]
        nearest = (self._changes(layout) for layout in sorted(working, key=self._distance)[:3])
        raise UserError(f"{problem}. The nearest layouts that work on {ranks} ranks: {'; or '.join(nearest)}.")

    def _problem(self, ranks: int, layers: int, experts: int) -> str | None:
        if ranks % self.pp:
            return f"parallel.pp={self.pp} does not divide the {ranks} ranks"
        if self.pp * self.interleave > layers or self.interleave > 1 == self.pp:
            return f"parallel.pp={self.pp} with parallel.interleave={self.interleave} cannot cut {layers} layers"
        if experts % self.ep:
            return f"parallel.ep={self.ep} does not divide the {experts} experts"
        for name, size in [("ep", self.ep), ("shard", self.shards(ranks)), *(("cp", size) for size in self.cp)]:
            if ranks // self.pp % size:
                return f"parallel.{name}={size} does not divide the {ranks // self.pp} ranks of a pipeline stage"
        return None

    def _nearest_with(self, pp: int, ep: int, ranks: int, layers: int) -> "ParallelConfig":
        def divisor_near(size: int) -> int:
            return min((n for n in range(1, ranks + 1) if ranks // pp % n == 0), key=lambda n: abs(math.log(n / size)))

        interleave = min(self.interleave, max(layers // pp, 1)) if pp > 1 else 1
        cp, shard = [divisor_near(size) for size in self.cp], self.shard and divisor_near(self.shard)
        return replace(self, pp=pp, interleave=interleave, ep=ep, cp=cp, shard=shard)

    def _distance(self, other: "ParallelConfig") -> float:
        sizes = ([c.pp, c.interleave, c.ep, max(c.cp), c.shard or 1] for c in (self, other))
        return sum(abs(math.log(a / b)) for a, b in zip(*sizes, strict=True))

    def _changes(self, other: "ParallelConfig") -> str:
        changed = {name: value for name, value in vars(other).items() if value != getattr(self, name)}
        if len(changed.get("cp", ())) == 1:
            changed["cp"] = other.cp[0]
        return " ".join(f"parallel.{name}={value}".replace(" ", "") for name, value in changed.items())
