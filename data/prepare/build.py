"""The pipeline from input files to a token store. Stopped at any moment, it resumes and gives the same bytes."""

import fcntl
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from k3train.data import store
from k3train.data.config import DataConfig, MediaConfig
from k3train.data.prepare import page, tokenizer_files
from k3train.data.prepare.assemble import assemble
from k3train.data.prepare.built_in import installed_python
from k3train.data.prepare.catalog import Catalog
from k3train.data.prepare.dedup import deduplicate
from k3train.data.prepare.imported import TOKEN_FORMATS
from k3train.data.prepare.inputs import LOCK, Input, find_input
from k3train.data.prepare.media.attachments import Record
from k3train.data.prepare.media.copies import drop_copies
from k3train.data.prepare.media.rendered import BYTES_PER_CHARACTER
from k3train.data.prepare.media.stamps import changes, gather_stamps
from k3train.data.prepare.parts import Part, divide
from k3train.data.prepare.readers import read
from k3train.data.prepare.report import account
from k3train.data.prepare.scorer import scorer_files
from k3train.data.prepare.shard import Shard, write_shard
from k3train.data.prepare.split import hold_out
from k3train.data.prepare.tokenizer import Tokenizer
from k3train.data.prepare.workers import start_workers
from k3train.errors import UserError, require
from k3train.files import flush_to_disk

REVISION = 6
"""Raised whenever the same input and settings would give another store, so that old caches are not reused."""
FIRST_RELEASED = 4
"""For input and settings that this revision knew, its keys must stay as they were: runs find their stores by them."""
NOT_CONTENT = ("path", "held_out_path", "cache", "workers", "ray")
AFTER_SHARDS = ("held_out_tokens", "max_removed", "deduplicate", "similarity")
BPE_SAMPLE, BPE_PARTS = 64 << 20, 16


class Job(NamedTuple):
    config: DataConfig
    input: Input | int
    """The files, or how many bytes to take of the Python source on this machine."""
    held_out: Input | None
    key: str
    """Changes with the settings, the tokeniser's and scorer's files, and any input file's path, size or time."""
    shards_key: str
    """The same, without the settings that apply later. A job stopped for its losses need not read everything again."""


def plan(config: DataConfig, built_in_bytes: int = 0, revision: int = REVISION) -> Job:
    if config.path is not None:
        config = replace(config, media=replace(config.media, rendered=False))
    built_in_bytes //= BYTES_PER_CHARACTER if config.media.rendered else 1
    input = built_in_bytes if config.path is None else find_input(config.path, config.format)
    held_out = find_input(config.held_out_path, config.format) if config.held_out_path else None
    files = [found.files if isinstance(found, Input) else found for found in (input, held_out)]
    tools = tokenizer_files.local_files(config.tokenizer) + (scorer_files(config.scorer) if config.scorer else [])
    digests = [hashlib.sha256(file.read_bytes()).digest() for file in tools]

    def key(*ignored: str) -> str:
        settings = [
            getattr(config, field.name) for field in fields(DataConfig) if field.name not in (*ignored, "media")
        ]
        settings += [config.media] if config.media != MediaConfig() else []
        return hashlib.sha256(repr((store.VERSION, revision, settings, files, digests)).encode()).hexdigest()[:16]

    return Job(config, input, held_out, key(*NOT_CONTENT), key(*NOT_CONTENT, *AFTER_SHARDS))


def build(job: Job, folder: Path, overwrite: bool = False) -> bool:
    """Makes `folder` the job's store, unless it is already, and says whether it had to. A second caller waits."""
    folder = folder.expanduser().absolute()

    def is_done() -> bool:
        if overwrite or not store.is_store(folder):
            return False
        require(
            store.TokenStore(folder).manifest["key"] == job.key and not changes(folder),
            f"{folder} holds a store made from other input or settings: use a new output, or overwrite=true.",
        )
        return True

    if is_done():  # without the lock, so that a finished store may be read-only
        return False
    is_new = not folder.exists()
    with _locked(folder):
        if is_done():
            return False
        work = folder / f".work-{job.shards_key}"
        for stale in set(folder.glob(".work-*")) - {work}:
            shutil.rmtree(stale)
        work.mkdir(exist_ok=True)
        try:
            _run(job, work, folder)
        except UserError:
            if not any(work.glob("shard-*")):
                shutil.rmtree(folder if is_new else work)
            raise
        shutil.rmtree(work)
    return True


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    try:
        while True:
            folder.mkdir(parents=True, exist_ok=True)
            is_ours = not any(folder.iterdir()) or (folder / LOCK).exists() or store.is_store(folder)
            require(is_ours, f"{folder} is not empty and is not a token store: use a new folder.")
            with (folder / LOCK).open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if os.fstat(lock.fileno()).st_nlink:  # or else the caller before this one failed and removed the folder
                    yield
                    return
    except OSError as error:
        raise UserError(f"Cannot write the token store {folder}: {error}. Once that is fixed, it resumes.") from None


def _run(job: Job, work: Path, folder: Path) -> None:
    config = job.config
    input = installed_python(job.input) if isinstance(job.input, int) else job.input
    if input.notes:
        print(f"Left out as notes on the data: {', '.join(input.notes)}", file=sys.stderr)
    given = divide(job.held_out, config) if job.held_out else []
    parts = given + divide(input, config)
    if isinstance(job.input, int):  # a package may have been installed since an interrupted attempt
        shutil.rmtree(work)
    encoder = Tokenizer(_tokenizer_folder(config, parts[len(given) :], work), config.end_of_text)
    if encoder.is_slow:
        print(f"gigatoken does not take {config.tokenizer}, so the much slower tokenizers is used.", file=sys.stderr)
    shards = [Shard(work / f"shard-{i}", encoder.vocabulary.dtype) for i in range(len(parts))]
    with start_workers(config, sum(part.size for part in parts), len(parts)) as workers:
        # The user's held-out set is taken as it is.
        unfiltered = replace(config, filters=[], scorer=None, media=replace(config.media, filters=[], rendered=False))
        left = [i for i, shard in enumerate(shards) if not shard.is_whole()]
        tasks = [(parts[i], shards[i].folder, encoder, config if i >= len(given) else unfiltered) for i in left]
        workers.run("Reading, filtering, tokenising", write_shard, tasks)
        catalog = Catalog(parts, shards, len(given))
        catalog.check_records(config)
        catalog.check_media(config)
        catalog.check_losses(config)
        _check_named(input, catalog, config)
        if config.deduplicate:
            deduplicate(catalog, encoder.vocabulary, config.similarity, workers)
            if catalog.visual.any() and "perceptual_duplicate" in config.media.filters and not config.media.rendered:
                drop_copies(catalog, config.similarity, workers)
        hold_out(catalog, config.held_out_tokens, work, workers)
    require(catalog.has_training_text(), f"All of {config.path} is in held_out_path: nothing is left to train on.")
    for name in (store.MANIFEST, *store.TEXT_FILES, *store.MEDIA_FILES):
        (folder / name).unlink(missing_ok=True)  # a run that has the old files mapped keeps them
    shutil.rmtree(folder / "tokenizer", ignore_errors=True)
    manifest = assemble(catalog, encoder, folder) | {"tokenizer": config.tokenizer, "key": job.key}
    gather_stamps((shard.folder for shard in shards), [file.path for file in input.files], folder)
    report = account(catalog, encoder.vocabulary, folder)
    (folder / "report.json").write_text(json.dumps(report, indent=2), encoding="utf-8")
    (folder / "report.html").write_text(page.render(report), encoding="utf-8")
    if config.tokenizer != "bytes":
        shutil.copytree(encoder.folder, folder / "tokenizer")
    (work / store.MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
    flush_to_disk(*folder.glob("[!.]*"), *folder.glob("tokenizer/*"), work / store.MANIFEST)
    (work / store.MANIFEST).replace(folder / store.MANIFEST)


def _check_named(input: Input, catalog: Catalog, config: DataConfig) -> None:
    named = [file.name for file in input.files if file.format == "named"]
    require(
        not named or not config.media.columns or any(len(shard.shelf.files()) for shard in catalog.shards),
        f"{config.path} holds images or videos, such as {''.join(named[:1])}, and no record names any. "
        "Set media.columns=[KEY] to the key that does, or media.columns=[] to read the text alone.",
    )


def _tokenizer_folder(config: DataConfig, parts: list[Part], work: Path) -> Path:
    folder, partial = work / "tokenizer", work / "partial-tokenizer"
    if not folder.exists():
        partial.mkdir(parents=True, exist_ok=True)
        if config.tokenizer.startswith("bpe:"):
            tokenizer_files.train(config.tokenizer, _sample(parts, config), partial)
        elif config.tokenizer != "bytes":
            tokenizer_files.fetch(config.tokenizer, partial)
        partial.rename(folder)
    return folder


def _sample(parts: list[Part], config: DataConfig) -> list[bytes]:
    """Text to train a tokeniser on: the beginnings of parts from all over the input."""
    parts = [part for part in parts if part.format not in TOKEN_FORMATS]
    require(parts, f"tokenizer={config.tokenizer} trains on text, and {config.path} holds only tokens.")
    parts, texts = parts[:: -(-len(parts) // BPE_PARTS)], []
    for part in parts:
        left = BPE_SAMPLE // len(parts)
        found = ([x.text] if isinstance(x, Record) else x["text"].drop_null().to_pylist() for x in read(part, config))
        for text in chain.from_iterable(found):
            texts.append(text[:left].decode(errors="ignore").encode())
            if (left := left - len(text)) <= 0:
                break
    return texts
