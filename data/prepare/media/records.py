"""From a row's columns, or a line's keys, to a document whose images and videos have their places in its text."""

import base64
import io
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import zip_longest
from typing import IO, Any, NamedTuple

from k3train.data.config import DataConfig, MediaConfig
from k3train.data.media.libraries import require_decoder
from k3train.data.prepare.inputs import VIDEO_SUFFIXES
from k3train.data.prepare.media.attachments import CORRUPT, MISSING, Attachment, Clip, Loss, Record

OTHER_TEXT_COLUMNS = ("texts", "caption", "txt", "content")
PLACE = re.compile(r"(<image>|<video>|<\|kimi_image_placeholder\|>)")

Finder = Callable[[str], IO[bytes]]
"""Opens the file that a record names, or raises a `Loss`."""


class Reference(NamedTuple):
    value: Any
    """Bytes, a path, a data URI, Hugging Face's {bytes, path}, or a list of those: a video's frames."""
    is_video: bool


def is_laid_out(fields: dict[str, Any], columns: list[str], config: DataConfig) -> bool:
    """Whether a record keeps its text as only those with media do: in parts, or under another name."""
    if not columns or not isinstance(fields.get(config.text_column, []), list):
        return False
    text = _text_of(fields, config)
    has_parts = isinstance(text, list) and any(isinstance(part, dict) for part in text)
    return has_parts or any(name in fields for name in columns)


def values_of(fields: dict[str, Any], columns: list[str]) -> list[str | bytes]:
    """The files, paths and other strings that a record has under these keys."""
    found = (fields[name] for name in columns if name in fields)
    each = (_content(value) for some in found for value in (some if isinstance(some, list) else [some]))
    return [value for value in each if value and isinstance(value, str | bytes)]


def _content(value: Any) -> Any:
    return value.get("bytes") or value.get("path") if isinstance(value, dict) else value


def arrange(fields: dict[str, Any], columns: list[str], config: DataConfig) -> list[str | Reference]:
    """A record's texts and media in the order in which they are read."""
    if not any(name in fields for name in (config.text_column, *OTHER_TEXT_COLUMNS)):
        raise ValueError(f"no text under {config.text_column!r} (text_column may be any of {list(fields)})")
    text, lists = _text_of(fields, config), [_references(fields, name) for name in columns]
    if text is None and not any(map(any, lists)):
        raise ValueError("no text")
    if not isinstance(text, list):
        return _placed(text or "", [found for row in lists for found in row if found])
    parts: list[str | Reference] = []
    for *media, piece in zip_longest(*lists, text):  # parallel lists, with nulls where the other has its turn
        parts += filter(None, media)
        if isinstance(piece, dict):
            has_any = any(piece.get(name) for name in columns)
            parts += arrange(({config.text_column: None} if has_any else {}) | piece, columns, config)
        else:
            parts += _placed(piece or "", [])
    return parts


def to_record(
    fields: dict[str, Any], parts: Iterable[str | Reference], source: str, find: Finder, config: DataConfig
) -> Record:
    text, media, follows_text = bytearray(), [], False
    for part in filter(None, parts):
        if isinstance(part, Reference):
            media.append(Attachment(len(text), _name(part.value), partial(_load, part, find, config.media)))
        else:
            text += b"\n" * follows_text + part.encode()
        follows_text = isinstance(part, str)
    name, given = (fields.get(column) for column in (config.id_column, config.source_column))
    name, source = None if name is None else _printable(name), source if given is None else _printable(given)
    return Record(name, source, bytes(text), media)


def _printable(value: Any) -> str:
    """JSON can spell half a character."""
    return str(value).encode(errors="replace").decode()


def _text_of(fields: dict[str, Any], config: DataConfig) -> Any:
    found = (fields[name] for name in (config.text_column, *OTHER_TEXT_COLUMNS) if fields.get(name))
    return next(found, fields.get(config.text_column))


def _references(fields: dict[str, Any], column: str) -> list[Reference | None]:
    value, is_video = fields.get(column), "video" in column or f".{column}" in VIDEO_SUFFIXES
    is_frames = column == "video" and isinstance(value, list) and not any(map(_is_video, value))
    values = value if isinstance(value, list) and not is_frames else [value]
    values = [None if isinstance(each, int | float) else each for each in values]  # a flag or a count
    return [Reference(each, is_video or _is_video(each)) if each else None for each in values]


def _placed(text: Any, media: list[Reference]) -> list[str | Reference]:
    """The media take the places that the text marks, if it marks one for each. Otherwise they come first."""
    text = text.decode() if isinstance(text, bytes) else text
    if not isinstance(text, str):
        raise ValueError(f"its text is {type(text).__name__}, and not a string")
    pieces = PLACE.split(text)
    if len(pieces) // 2 != len(media):
        return [*media, text]
    for number in range(1, len(pieces), 2):
        fitting = (each for each in media if each.is_video == (pieces[number] == "<video>"))
        media.remove(chosen := next(fitting, media[0]))
        pieces[number] = chosen
    return pieces


def _is_video(value: Any) -> bool:
    return posixpath.splitext(_name(value))[1].lower() in VIDEO_SUFFIXES


def _name(value: Any) -> str:
    value = value[0] if isinstance(value, list) and value else value
    value = value.get("path") if isinstance(value, dict) else value
    is_path = isinstance(value, str) and not value.startswith("data:")
    return _printable(value[:200]) if is_path else "embedded media"


def _load(reference: Reference, find: Finder, config: MediaConfig) -> Iterator[Clip | Loss]:
    value = reference.value
    require_decoder(is_video := reference.is_video or isinstance(value, list))
    if not is_video:
        from k3train.data.prepare.media.images import load_image

        return load_image(partial(_open, value, find), config)

    from k3train.data.prepare.media.video import load_frames, load_video

    if isinstance(value, list):
        return load_frames([partial(_open, frame, find) for frame in value], config)
    return load_video(partial(_open, value, find), config)


def _open(value: Any, find: Finder) -> IO[bytes]:
    value = _content(value)
    if isinstance(value, bytes):
        return io.BytesIO(value)
    if not isinstance(value, str):
        raise Loss(MISSING, "it is neither bytes nor a path")
    if not value.startswith("data:"):
        return find(value)
    try:
        return io.BytesIO(base64.b64decode(value.partition(",")[2]))
    except ValueError as error:
        raise Loss(CORRUPT, str(error)) from None
