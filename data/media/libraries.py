"""Pillow and PyAV are an extra, which text alone does not need."""

from functools import cache
from importlib.util import find_spec

from k3train.errors import require


@cache
def require_decoder(video: bool) -> None:
    is_there = find_spec("PIL") and (not video or find_spec("av"))
    require(
        is_there,
        "Images need Pillow, and video needs PyAV: pip install av pillow. For text alone, set media.columns=[].",
    )
