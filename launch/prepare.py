"""Turn raw documents into a token store: read, filter, deduplicate and tokenise. The same command again resumes.

    python launch/prepare.py input=books/ output=stores/books
    python launch/prepare.py input='web/*.jsonl.zst' output=stores/web tokenizer=openai-community/gpt2 workers=16
    python launch/prepare.py input='shards/*.tar' output=stores/captions media.max_patches=4096

input=      a file, folder, glob or URI of Parquet, Arrow, JSONL, WebDataset tar, text, or Megatron or .npy tokens
output=     the store's folder; train on it with data.path=
tokenizer=  bytes (the default), bpe:SIZE, or a tokenizer.json or K3's tiktoken.model by path or hub name
workers=    local processes (default: one per core), or ray=ADDRESS for a cluster

docs/data.md is the manual, and docs/media.md that of images and video. Every `data.` setting in docs/settings.md
works here, without the prefix.
"""

import gc
import os
import sys
import time
from pathlib import Path

from k3train import cli


def main(arguments: list[str]) -> None:
    gc.disable()  # modules last as long as the process, and searching them for garbage slows its start and its exit
    from k3train.config.load import load
    from k3train.data.config import PrepareConfig
    from k3train.data.prepare.build import build, plan
    from k3train.data.prepare.report import summary

    gc.freeze()
    gc.enable()
    if int(os.environ.get("RANK", 0)):  # under torchrun, the first rank and its workers do it all
        return
    config, start = load(PrepareConfig, arguments), time.perf_counter()
    folder = Path(config.output).expanduser()
    try:
        build(plan(config), folder, config.overwrite)
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command resumes.")
    print(summary(folder))
    print(f"Done in {time.perf_counter() - start:.1f} s. Train with data.path={folder}")


if __name__ == "__main__":
    cli.run(main, __doc__)
