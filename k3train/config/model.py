"""The shape of the model."""

from dataclasses import dataclass, field, replace
from operator import attrgetter

from k3train.config.vision import VisionConfig
from k3train.errors import require, require_at_least

WIDTHS = (
    "hidden", "q_rank", "kv_rank", "key_dim", "shared_key_dim", "value_dim", "dense_width", "latent", "expert_width",
)  # fmt: skip


@dataclass
class ModelConfig:
    vocab: int
    """Rows of the embedding and the head. It may exceed the tokeniser's vocabulary."""
    hidden: int
    """Width of the residual stream."""
    layers: int
    """Decoder layers, each a token mixer and a feed-forward network."""
    block: int
    """Layers in one AttnRes block."""
    kda_heads: int
    """Heads of a KDA layer."""
    mla_heads: int
    """Heads of an MLA layer."""
    q_rank: int
    """Width of MLA's compressed query."""
    kv_rank: int
    """Width of MLA's compressed keys and values."""
    dense_width: int
    """Inner width of a dense feed-forward network."""
    latent: int | None
    """Width of what the routed experts read and write. `null` gives full-width experts, with no projections."""
    expert_width: int
    """Inner width of one expert."""
    experts: int
    """Routed experts in a layer."""
    top_k: int
    """Routed experts that a token uses."""
    shared_experts: int = 2
    """Full-width experts that every token uses."""
    dense_layers: int = 1
    """Leading layers that have a dense feed-forward network instead of experts."""
    pattern: str = "KKKM"
    """Token mixers, repeated down the stack: K is KDA, M is gated MLA. The last layer is always MLA."""
    attnres: bool = True
    """Mix over depth with Block AttnRes. `false` gives plain residuals."""
    kda_dim: int = 128
    """Key and value size of a KDA head."""
    key_dim: int = 128
    """Key channels that each MLA head has for itself."""
    shared_key_dim: int = 64
    """Key channels that all MLA heads share. Other models rotate these; K3 does not."""
    value_dim: int = 128
    """Value size of an MLA head."""
    gate_cap: float = 4.0
    """SiTU's bound on its gate. With both bounds at `inf`, it is SwiGLU."""
    up_cap: float = 25.0
    """SiTU's bound on its linear part."""
    eps: float = 1e-5
    """Epsilon of every RMSNorm but the two inside MLA."""
    init_std: float = 0.02
    """Standard deviation of the initial matrices and convolutions (ours)."""
    mtp: bool = False
    """Train a multi-token prediction layer too. Exports leave it out."""
    vision: VisionConfig = field(default_factory=VisionConfig)

    def __post_init__(self) -> None:
        counts = ("vocab", "layers", "block", "kda_heads", "kda_dim", "mla_heads", "top_k", "shared_experts")
        require_at_least(1, "model", self, *counts, *self._widths, "gate_cap", "up_cap")
        require_at_least(0, "model", self, "dense_layers", "eps", "init_std")
        require(
            self.top_k < self.experts,
            f"model.top_k={self.top_k} must be below model.experts={self.experts}: lower it or add experts.",
        )
        require(
            self.pattern and set(self.pattern) <= set("KM"),
            f"model.pattern={self.pattern} is not known: write it with K (KDA) and M (MLA), such as KKKM.",
        )
        require(
            self.attnres or not self.mtp,
            "model.mtp=true reads the embedding that AttnRes carries up the stack: set model.attnres=true, or "
            "model.mtp=false.",
        )

    @property
    def released(self) -> "ModelConfig":
        """The model that training is for: without the prediction layer."""
        return replace(self, mtp=False)

    @property
    def mixers(self) -> str:
        """One letter a layer."""
        return (self.pattern * self.layers)[: self.layers - 1] + "M"

    @property
    def routed_width(self) -> int:
        return self.latent or self.hidden

    @property
    def _widths(self) -> list[str]:
        return [name for name in WIDTHS if getattr(self, name) is not None]

    @property
    def caps(self) -> tuple[float, float]:
        return self.gate_cap, self.up_cap

    def check_kernel_limits(self) -> None:
        """Refuse a shape that the Triton kernels do not take."""

        def limit(holds: bool, name: str, rule: str) -> None:
            fix = f"make it {rule}, or set run.kernels=false"
            require(holds, f"The GPU kernels do not take model.{name}={attrgetter(name)(self)}: {fix}.")

        for name in self._widths:
            limit(getattr(self, name) % 8 == 0, name, "a multiple of 8")
        largest = {"key_dim": 128, "shared_key_dim": 128, "value_dim": 128, "experts": 1024, "top_k": 32}
        largest |= dict.fromkeys(("hidden", "q_rank", "kv_rank", "latent"), 16_384)
        for name, most in largest.items():
            limit((getattr(self, name) or 0) <= most, name, f"at most {most}")
        limit(self.kda_dim in (16, 32, 64, 128), "kda_dim", "16, 32, 64 or 128")
        limit(self.layers <= 15 * self.block or not self.attnres, "block", "at least a fifteenth of model.layers")
        for name, most in {"vision.hidden": 16_384, "vision.head_dim": 128}.items():
            size = attrgetter(name)(self)
            limit(size % 8 == 0 and size <= most, name, f"a multiple of 8 up to {most}")
