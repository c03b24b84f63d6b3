"""Writing files so that a kill or a full disk leaves the old ones whole, and a user hears why a write failed."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from k3train.errors import UserError


def flush_to_disk(*paths: Path) -> None:
    """Files, or the names in folders."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def replace_file(file: Path, text: str) -> None:
    draft = file.with_suffix(".partial")
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(file)


def set_aside(file: Path) -> Path:
    """Its new name, which nothing will write to."""
    return file.rename(file.with_stem(f"{file.stem}-{time.time_ns()}"))


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Around writes to the place that a command's `output=` names."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{output} cannot be written ({error.strerror}): fix that, or set another output=.") from None
