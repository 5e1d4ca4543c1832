"""How a stored run of reading versions 1 to 3 decodes its captions, so that it goes on with the words it began with."""

import codecs
from typing import NamedTuple

from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.text import decode

ASSUMED_ENCODING = "cp1252"
_UTF_32 = (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)


class Text(NamedTuple):
    content: str
    is_assumed: bool = False
    """This is true where such a run reads a file that is not Unicode as Windows-1252."""


def read_text(data: bytes, name: str, reading: Reading) -> Text:
    """Decodes a caption or metadata file as the run does."""
    try:
        return Text(decode(data, name, reading.caption_encoding))
    except BadSample:
        if not reading.is_strict and data.startswith(_UTF_32):
            return Text(decode(data.decode("utf-32", "replace").encode(), name))
        if reading.is_strict or reading.caption_encoding:
            raise
    return Text(decode(data, name, ASSUMED_ENCODING), is_assumed=True)
