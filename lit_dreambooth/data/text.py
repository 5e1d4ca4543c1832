"""Turning the bytes of a user's text file into text."""

import codecs
import logging
from typing import NamedTuple

from bs4 import UnicodeDammit

from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.errors import UserError

log = logging.getLogger(__name__)

_ANSI = "windows-1252"
# The library takes an empty text for a failure.
_EMPTY_FILES = (
    b"",
    codecs.BOM_UTF8,
    codecs.BOM_UTF16_LE,
    codecs.BOM_UTF16_BE,
    codecs.BOM_UTF32_LE,
    codecs.BOM_UTF32_BE,
)


class Text(NamedTuple):
    content: str
    is_assumed: bool
    """This is true if the file is not Unicode and no encoding was set, so that it was read as Windows-1252."""


def codec_name(encoding: str | None, key: str) -> str | None:
    """Returns Python's name for the encoding that the user set with `key`."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"{key}: {encoding!r} is no text encoding. Give one like gbk, shift_jis or cp1252.") from None
    return codecs.lookup(encoding).name


def read_text(data: bytes, name: str, encoding: str | None = None) -> Text:
    """Decodes by the byte-order mark, or else as `encoding`. None stands for UTF-8, then Windows-1252."""
    if data in _EMPTY_FILES:
        return Text("", False)
    allowed = [encoding] if encoding else ["utf-8", _ANSI]
    found = UnicodeDammit(data, user_encodings=allowed)
    if found.detector.sniffed_encoding:
        allowed = [found.detector.sniffed_encoding]
    text = found.unicode_markup or ""
    # Where these encodings fail, the library goes on to guess. A guess is never trained on.
    if found.original_encoding not in allowed or found.contains_replacement_characters:
        raise BadSample(f"{name} is not {encoding or 'Unicode'} text; save it as UTF-8")
    if "\0" in text:
        raise BadSample(f"{name} holds NUL bytes, as UTF-16 without a byte-order mark does; save it as UTF-8")
    # Files that were joined keep their marks, and `copy` on Windows ends the result with Ctrl-Z.
    return Text(text.replace("\ufeff", "").rstrip("\x1a"), found.original_encoding == _ANSI)


def decode(data: bytes, name: str) -> str:
    """Decodes a single file, such as a list of prompts. One that is not Unicode is named in the log."""
    text = read_text(data, name)
    if text.is_assumed:
        log.warning(f"{name} is not Unicode, and is read as Windows-1252. If that is wrong, save it as UTF-8.")
    return text.content
