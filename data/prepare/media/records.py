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


def has_media(fields: dict[str, Any], columns: Iterable[str], config: DataConfig) -> bool:
    """Or a list of texts, which is how a table of interleaved documents gives one without media."""
    is_interleaved = bool(columns) and isinstance(_text_of(fields, config), list)
    return is_interleaved or any(fields.get(name) not in (None, "", []) for name in columns)


def arrange(fields: dict[str, Any], columns: list[str], config: DataConfig) -> list[str | Reference]:
    """A record's texts and media in the order in which they are read."""
    if not any(name in fields for name in (config.text_column, *OTHER_TEXT_COLUMNS)):
        raise ValueError(f"no text under {config.text_column!r} (text_column may be any of {list(fields)})")
    text, lists = _text_of(fields, config), [_references(fields, name) for name in columns]
    if not isinstance(text, list):
        return _placed(text or "", [found for row in lists for found in row if found])
    parts: list[str | Reference] = []
    for *media, piece in zip_longest(*lists, text):  # parallel lists, with nulls where the other has its turn
        parts += filter(None, media)
        if isinstance(piece, dict):
            has_any = has_media(piece, columns, config)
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
    labels = (None if name is None else str(name), source if given is None else str(given))
    f"{labels[0]}{labels[1]}".encode()  # JSON can spell half a character
    return Record(*labels, bytes(text), media)


def _text_of(fields: dict[str, Any], config: DataConfig) -> Any:
    return next((fields[name] for name in (config.text_column, *OTHER_TEXT_COLUMNS) if fields.get(name)), None)


def _references(fields: dict[str, Any], column: str) -> list[Reference | None]:
    value, is_video = fields.get(column), "video" in column or f".{column}" in VIDEO_SUFFIXES
    is_frames = column == "video" and isinstance(value, list) and not any(map(_is_video, value))
    values = value if isinstance(value, list) and not is_frames else [value]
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
    return value[:200].encode(errors="replace").decode() if is_path else "embedded media"


def _load(reference: Reference, find: Finder, config: MediaConfig) -> Iterator[Clip | Loss]:
    from k3train.data.prepare.media.images import load_image

    value = reference.value
    if not reference.is_video and not isinstance(value, list):
        return load_image(partial(_open, value, find), config)

    from k3train.data.prepare.media.video import load_frames, load_video

    if isinstance(value, list):
        return load_frames([partial(_open, frame, find) for frame in value], config)
    return load_video(partial(_open, value, find), config)


def _open(value: Any, find: Finder) -> IO[bytes]:
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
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
