"""The shape of the vision tower. Apart from its depth, the defaults are the released ones."""

from dataclasses import dataclass

from k3train.errors import require, require_at_least, require_choice


@dataclass
class VisionConfig:
    layers: int = 0
    """Blocks of the vision tower. 0 is a model without one; the release has 27."""
    hidden: int = 1024
    """Width of a patch in the tower."""
    heads: int = 12
    """Attention heads of a block."""
    head_dim: int = 128
    """Key and value size of a head."""
    mlp_width: int = 4096
    """Inner width of a block's feed-forward network."""
    table_rows: int = 64
    """Rows of the learned position table, which is resized to each image."""
    table_columns: int = 64
    """Columns of that table."""
    clips: str = "joint"
    """A clip's attention: `joint` over all its patches, or `divided` into a pass within frames and one across them."""

    def __post_init__(self) -> None:
        require_at_least(0, "model.vision", self, "layers")
        sizes = "hidden", "heads", "head_dim", "mlp_width", "table_rows", "table_columns"
        require_at_least(1, "model.vision", self, *sizes)
        require_choice("model.vision.clips", self.clips, "joint", "divided")
        for name, multiple in {"hidden": 2, "head_dim": 4}.items():  # sines and cosines, for time and for two axes
            value = getattr(self, name)
            require(value % multiple == 0, f"model.vision.{name}={value} must be a multiple of {multiple}: round it.")
