"""Pre-train Kimi K3-architecture models."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from k3train.model.pretrained import from_pretrained

__all__ = ["from_pretrained"]


def __getattr__(name: str) -> object:
    """Import torch only when it is wanted, so that `--help` and mistakes in settings are answered at once."""
    if name != "from_pretrained":
        raise AttributeError(name)
    from k3train.model.pretrained import from_pretrained

    return from_pretrained
