"""Turning the bytes of a user's text file into text."""

import codecs
from typing import NamedTuple

import webencodings

from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.errors import UserError

ASSUMED_ENCODING = "cp1252"
_UTF_32 = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)


class Text(NamedTuple):
    content: str
    is_assumed: bool = False
    """This is true where a file that is not Unicode was read as Windows-1252."""


def codec_name(encoding: str | None, key: str) -> str | None:
    """Returns Python's name for the encoding that the user set with `key`."""
    if encoding is None:
        return None
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(f"{key}: {encoding!r} is no text encoding. Give one like gbk, shift_jis or cp1252.") from None
    return codecs.lookup(encoding).name


def decode(data: bytes, name: str, encoding: str | None = None) -> str:
    """Decodes by the byte-order mark, or else as `encoding`. None stands for UTF-8."""
    encoding = encoding or "UTF-8"
    try:
        text: str = webencodings.decode(data, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")[0]
    except UnicodeError:
        raise BadSample(f"{name} is not {encoding} text; save it as UTF-8") from None
    if "\0" in text:
        raise BadSample(f"{name} holds NUL bytes, as UTF-32 or UTF-16 with no byte-order mark does; save it as UTF-8")
    # Files that were joined keep their marks, and `copy` on Windows ends the result with Ctrl-Z.
    return text.replace("\ufeff", "").rstrip("\x1a")


def read_text(data: bytes, name: str, encoding: str | None, strict: bool) -> Text:
    """Decodes a caption or metadata file. `strict` is a run's rule `checks_encoding`."""
    try:
        return Text(decode(data, name, encoding))
    except BadSample:
        if not strict and data.startswith(_UTF_32):
            return Text(decode(data.decode("utf-32", "replace").encode(), name))
        if strict or encoding:
            raise
    return Text(decode(data, name, ASSUMED_ENCODING), is_assumed=True)
