"""Finds the token store that a data config stands for, and prepares it the first time."""

import fcntl
import hashlib
import os
from dataclasses import replace
from pathlib import Path

from k3train.data.config import DataConfig
from k3train.data.prepare.build import build
from k3train.data.prepare.inputs import find_files, installed_python
from k3train.data.store import VERSION, is_store


def prepare_store(config: DataConfig, tokens_needed: int) -> Path:
    """The folder of the store. `tokens_needed` sizes the built-in corpus, and matters to nothing else."""
    if config.path is not None and is_store(Path(config.path).expanduser()):
        return Path(config.path).expanduser()
    size = max(1 << 24, 1 << int(1.1 * tokens_needed).bit_length())
    files = None if config.path is None else find_files(config.path)
    key = hashlib.sha256(repr((VERSION, replace(config, path=None, cache=None), files or size)).encode()).hexdigest()
    cache = config.cache or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "k3train")
    folder = Path(cache).expanduser() / key[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_store(folder):
            build(files or installed_python(size), config, folder)
    return folder
