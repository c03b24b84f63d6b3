"""WebDataset's samples: the files of a tar, or of a folder, that share a name. Nothing is unpacked to disk."""

import io
import json
import posixpath
import re
import shutil
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

from k3train.data.config import DataConfig
from k3train.data.prepare.inputs import MEDIA_SUFFIXES, VIDEO_SUFFIXES, File, samples
from k3train.data.prepare.media.attachments import MISSING, Loss, Opener, Record
from k3train.data.prepare.media.records import Reference, arrange, to_record
from k3train.data.prepare.parts import Part

TEXT_SUFFIXES = (".txt", ".text", ".caption", ".md")


def read_folder(part: Part, config: DataConfig) -> Iterator[Record | dict[str, Any]]:
    for files in samples(part.files):
        members = {file.name: partial(part.filesystem.open_input_file, file.path) for file in files}
        yield _sample(files[0].name, members, files[0], config)


def read_tar(part: Part, config: DataConfig) -> Iterator[Record | dict[str, Any]]:
    """A sample's files need not follow each other, so a compressed tar is first inflated into one nameless file."""
    file = part.files[0]
    stream: IO[bytes]
    with ExitStack() as stack:
        if file.compression:
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(part.filesystem.open_input_stream(file.path, file.compression), stream)
            stream.seek(0)
        else:
            stream = stack.enter_context(io.BufferedReader(part.filesystem.open_input_file(file.path)))
        try:
            archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r:", errors="replace"))
            members = archive.getmembers()
        except tarfile.TarError as error:
            raise OSError(error) from None
        stream.seek(archive.offset)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes any damage for the end
            raise OSError("it is cut off or damaged")
        found: dict[str, dict[str, Opener]] = defaultdict(dict)
        for member in members:
            folder, name = posixpath.split(posixpath.normpath(member.name))
            if not member.isdir() and not name.startswith("."):
                key = posixpath.join(folder, name.partition(".")[0])
                found[key][posixpath.join(folder, name)] = partial(_member, archive, member)
        for key, files in found.items():
            yield _sample(key, files, file, config)


def _member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> IO[bytes]:
    """tar stores a file that it has met before as a hard link to that member."""
    try:
        if (member.isfile() or member.islnk()) and not member.issparse() and (file := archive.extractfile(member)):
            return file
    except (KeyError, RecursionError):
        pass
    raise Loss(MISSING, "it is a link or a device, and not a file in the tar")


def _sample(key: str, members: Mapping[str, Opener], file: File, config: DataConfig) -> Record | dict[str, Any]:
    names = sorted(members, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name))
    texts, notes, media = (
        [name for name in names if name.lower().endswith(suffixes)]
        for suffixes in (TEXT_SUFFIXES, ".json", MEDIA_SUFFIXES if config.media.columns else ())
    )
    # A sample's .json may name its files in full, without their folder, or without the sample's name.
    aliases = {alias: name for name in media for alias in (name, posixpath.basename(name), name[len(key) + 1 :])}

    def read(name: str) -> str:
        with members[name]() as stream:
            data = stream.read()
        return io.TextIOWrapper(io.BytesIO(data), config.encoding or json.detect_encoding(data[:4])).read()

    def find(name: str) -> IO[bytes]:
        if name not in aliases:
            raise Loss(MISSING, "the sample has no such file")
        return members[aliases[name]]()

    if not (texts or notes or media):
        problem = (
            "it has no text, and no media that is read (that takes media.columns, and a model with a vision tower)"
        )
        return {"id": key, "source": file.source, "problem": problem}
    try:
        fields = json.loads(read(notes[0])) if notes else {}
        fields = {config.id_column: key} | (fields if isinstance(fields, dict) else {})
        references = {name: Reference(name, name.lower().endswith(VIDEO_SUFFIXES)) for name in media}
        if len(texts) > 1 or (media and len(media) == len(names)):
            parts = [references.get(name) or read(name) for name in names if name in texts + media]
        else:
            fields |= {config.text_column: read(texts[0])} if texts else {}
            parts = _described(fields, references, aliases, config)
        return to_record(fields, parts, file.source, find, config)
    except (ValueError, RecursionError, Loss) as error:
        return {"id": key, "source": file.source, "problem": getattr(error, "detail", str(error))}


def _described(
    fields: dict[str, Any], references: dict[str, Reference], aliases: dict[str, str], config: DataConfig
) -> list[str | Reference]:
    """As the .json arranges the media, if it names every file. It may also name only where they once came from."""
    parts = arrange(fields, config.media.columns, config)
    named = {aliases.get(str(part.value)) for part in parts if isinstance(part, Reference)}
    if named >= set(references):
        return parts
    text = "\n".join(part for part in arrange(fields, [], config) if isinstance(part, str) and part)
    return arrange({config.text_column: text, "images": list(references)}, ["images"], config)
