"""The optimiser and its schedule. Moonshot published the warm-up, the cosine and the weight decay; the rest is ours."""

from dataclasses import dataclass

from k3train.errors import require, require_at_least, require_choice


@dataclass
class OptimConfig:
    lr: float
    """Peak learning rate, shared by Muon and AdamW (ours)."""
    kind: str = "muon"
    """`muon` for the matrices, with AdamW for the rest; or `adamw` for every parameter. A run cannot change it."""
    per_head: bool = True
    """Muon orthogonalises each head's rows of a projection apart. `false` takes the whole matrix."""
    balance: str = "quantile"
    """How each step sets the router bias: `quantile`, or `sign` for a fixed step towards an even load."""
    balance_step: float = 1e-3
    """The step of `sign`."""
    schedule: str = "cosine"
    """What follows the warm-up: `cosine`, or `wsd` (stable, then a linear decay)."""
    warmup: float = 0.01
    """Share of all tokens over which the rate rises."""
    cooldown: float = 0.2
    """Share of all tokens over which `wsd` decays (ours)."""
    final_lr: float = 0.1
    """The last rate, as a share of the peak (ours)."""
    horizon: float = 1.0
    """Share of all tokens at which the schedule ends; `cooldown` is then a share of those. Ladders set it."""
    weight_decay: float = 0.1
    """Decoupled decay of everything but KDA's `a_log` and `dt_bias`."""
    momentum: float = 0.95
    """Muon's momentum (ours)."""
    nesterov: bool = True
    """Whether Muon looks ahead along its momentum (ours)."""
    beta1: float = 0.9
    """AdamW's first-moment decay (ours)."""
    beta2: float = 0.95
    """AdamW's second-moment decay (ours)."""
    eps: float = 1e-8
    """AdamW's epsilon (ours)."""
    clip_norm: float = 1.0
    """Largest global gradient norm (ours). `inf` turns clipping off."""
    clip_logit: float = 100.0
    """QK-Clip's threshold on MLA's logits (ours). `inf` turns it off."""
    mtp_weight: float = 0.3
    """Weight of the multi-token prediction loss, where `model.mtp` is on (ours)."""
    max_skips: int = 5
    """Steps in a row with a non-finite gradient that are skipped before the job stops."""

    def __post_init__(self) -> None:
        require_choice("optim.kind", self.kind, "muon", "adamw")
        require_choice("optim.balance", self.balance, "quantile", "sign")
        require_choice("optim.schedule", self.schedule, "cosine", "wsd")
        require_at_least(0, "optim", self, "lr", "weight_decay", "balance_step", "mtp_weight", "max_skips")
        require(self.lr < 1, f"optim.lr={self.lr} is too large: rates from 1e-4 to 1e-2 are usual.")
        for name in ("eps", "clip_norm", "clip_logit"):
            require(getattr(self, name) > 0, f"optim.{name}={getattr(self, name)} must be above 0.")
        for name in ("warmup", "momentum", "beta1", "beta2"):
            require(0 <= getattr(self, name) < 1, f"optim.{name}={getattr(self, name)} must be from 0 to under 1.")
        require(self.warmup < self.horizon <= 1, f"optim.horizon={self.horizon} must be above optim.warmup, up to 1.")
        for name in ("cooldown", "final_lr"):
            require(0 <= getattr(self, name) <= 1, f"optim.{name}={getattr(self, name)} must be from 0 to 1.")
