"""Finds the token store that a data config stands for, and prepares it the first time."""

import os
import sys
from pathlib import Path

from k3train.data.config import DataConfig
from k3train.data.store import TokenStore, is_store
from k3train.errors import require

SMALLEST_BUILT_IN = 1 << 24


def prepare_store(config: DataConfig, tokens_needed: int, recorded: Path | None = None) -> Path:
    """The folder of the store. `tokens_needed` sizes the built-in corpus, and matters to nothing else.

    `recorded` is the store that a run began on. While input and settings are the same, the run keeps it, though newer
    filters would give other tokens.
    """
    if config.path is not None and is_store(folder := Path(config.path).expanduser()):
        made_with = TokenStore(folder).manifest["tokenizer"]
        require(
            config.tokenizer in (DataConfig.tokenizer, made_with),
            f"{folder} is already tokenised, with {made_with}: leave tokenizer={config.tokenizer} out.",
        )
        require(
            config.held_out_path is None,
            f"{folder} already has its held-out split: leave held_out_path out, or prepare it again.",
        )
        return folder

    from k3train.data.prepare.build import FIRST_RELEASED, REVISION, build, plan
    from k3train.data.prepare.report import summary

    needed = tokens_needed * (1.1 if config.tokenizer == "bytes" else 4.4)
    built_in_bytes = max(SMALLEST_BUILT_IN, 1 << int(needed).bit_length())  # similar budgets share a snapshot
    if recorded and is_store(recorded):
        keys = (plan(config, built_in_bytes, revision).key for revision in range(REVISION, FIRST_RELEASED - 1, -1))
        if TokenStore(recorded).manifest["key"] in keys:
            return recorded
    job = plan(config, built_in_bytes)
    cache = config.cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "k3train")
    folder = Path(cache).expanduser() / job.key
    if build(job, folder) and config.path is not None:
        print(summary(folder), file=sys.stderr)
    return folder
