"""Finds the token store that a data config stands for, and prepares it the first time."""

import hashlib
import os
import sys
from dataclasses import replace
from pathlib import Path

from k3train.data.config import DataConfig, MediaConfig
from k3train.data.store import TokenStore, is_store
from k3train.errors import require

SMALLEST_BUILT_IN = 1 << 24


def prepare_store(
    config: DataConfig, tokens_needed: int, recorded: Path | None = None, text_only: bool = False
) -> Path:
    """The folder of the store. `tokens_needed` sizes the built-in corpus, and matters to nothing else.

    `recorded` is the store that a run began on. While input and settings are the same, the run keeps it, though newer
    filters would give other tokens. `text_only`, for a model with no vision tower, leaves raw documents' media out.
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
    from k3train.data.prepare.media.stamps import changes
    from k3train.data.prepare.report import summary

    needed = tokens_needed * (1.1 if config.tokenizer == "bytes" else 4.4)
    built_in_bytes = max(SMALLEST_BUILT_IN, 1 << int(needed).bit_length())  # similar budgets share a snapshot
    given, config = config, replace(config, media=MediaConfig(columns=[])) if text_only and config.path else config
    if recorded and is_store(recorded):
        revisions = range(REVISION, FIRST_RELEASED - 1, -1)
        keys = (plan(each, built_in_bytes, revision).key for revision in revisions for each in (config, given))
        if TokenStore(recorded).manifest["key"] in keys:
            return recorded
    job = plan(config, built_in_bytes)
    cache = config.cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "k3train")
    folder = Path(cache).expanduser() / job.key
    while is_store(folder) and (changed := changes(folder)):  # the old store stays, for the runs that began on it
        folder = folder.with_name(hashlib.sha256((folder.name + changed).encode()).hexdigest()[:16])
    if build(job, folder) and config.path is not None:
        print(summary(folder), file=sys.stderr)
    return folder
