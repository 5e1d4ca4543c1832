"""Turning the bytes of a user's text file into text."""

import codecs

import webencodings

from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.errors import UserError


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
