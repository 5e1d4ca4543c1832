"""An image's caption: which file gives it, and how its lines and placeholders become the text that trains."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from lit_dreambooth.data.limits import MAX_CAPTION_CHARACTERS, BadSample
from lit_dreambooth.data.sources import remarks
from lit_dreambooth.data.sources.metadata import caption_in
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.remarks import Remark
from lit_dreambooth.data.sources.text import decode, read_text
from lit_dreambooth.settings.data import Lines

TEXT_SUFFIXES = ("txt", "caption")
PLACEHOLDER = re.compile(r"\[(?:trigger|name)\]")
"""This stands for the trigger in ai-toolkit's captions."""
SUBJECT = "{subject}"
"""This stands for the subject's words in the prompts that are sampled, and for the trigger in those that train."""
_PUNCTUATION = tuple(",.;:!?\u3001\u3002\uff0c\uff1b\uff1a\uff01\uff1f")
_FAR_FROM_ASCII = re.compile(rb"[\x80-\xff]{4}")


class Sidecar(NamedTuple):
    key: str
    data: bytes


class Chosen(NamedTuple):
    text: str
    """The caption's lines are kept apart."""
    remarks: list[tuple[str, Remark]]
    """Each remark comes with the key of the file that it is about."""


def is_json(text: str) -> bool:
    """Says whether a caption is a JSON object, as FLUX.2 takes them. Its lines are no tags."""
    try:
        return text.startswith("{") and isinstance(json.loads(text, strict=False), dict)
    except (ValueError, RecursionError):
        return False


def tidy(value: Any, keeps_json: bool = False) -> str:
    """Returns a caption without empty lines or runs of spaces. A list gives a line for each item."""
    if isinstance(value, list):
        # With the comma, the items stay apart however the lines are joined.
        value = ",\n".join(re.sub(r"[\r\n]", " ", str(part)) for part in value)
    if isinstance(value, dict):
        raise BadSample("its caption is a JSON object; name the text in it with data.caption_field, as in outer.inner")
    text = "" if value is None else str(value)
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise BadSample(f"its caption has {len(text):,} characters, above the limit of {MAX_CAPTION_CHARACTERS:,}")
    text = text.replace("\0", " ").encode(errors="replace").decode()
    if keeps_json and is_json(text.strip()):
        return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text.strip()))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return unicodedata.normalize("NFC", "\n".join(filter(None, lines)))


def clean(value: Any) -> str:
    """Returns a caption as one line of text. A list is taken as tags."""
    return tidy(value).replace("\n", " ")


def arrange(text: str, how: Lines) -> list[str]:
    """Returns the captions that a tidy text stands for. Only `random` gives more than one."""
    if "\n" not in text:
        return [text]
    lines = text.split("\n")
    if how == "space":
        return [" ".join(lines)]
    if how == "comma":
        ended = [line if line.endswith(_PUNCTUATION) else f"{line}," for line in lines[:-1]]
        return [" ".join([*ended, lines[-1]])]
    choices = list(filter(None, (line.rstrip(", ") for line in lines))) or [""]
    return choices[:1] if how == "first" else choices


def fill(text: str, words: str) -> str:
    """Puts `words` in the placeholders. Empty ones leave no stray comma or space behind."""
    if not PLACEHOLDER.search(text):
        return text
    filled = PLACEHOLDER.sub(lambda _: words, text)
    lines = (re.sub(r"( ?,)+", ",", " ".join(line.split())).lstrip(", ") for line in filled.split("\n"))
    return "\n".join(filter(None, lines))


def suffixes(field: str | None) -> tuple[str, ...]:
    """Returns the endings of the files beside an image that may hold its caption."""
    if field is None:
        return (*TEXT_SUFFIXES, "json")
    suffix = field.lower().lstrip(".")
    return ("json",) if suffix == "json" else (suffix, "json")


def _json_object(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .json file is not valid JSON ({error})") from None
    return record if isinstance(record, dict) else {}


def parse_json(data: bytes) -> dict[str, Any]:
    """Other programs leave JSON beside images too, so what is no object counts as empty."""
    return _json_object(decode(data, "its .json file"))


def read_caption(sidecars: Mapping[str, Sidecar], listed: Any, reading: Reading) -> Chosen:
    """Reads an image's caption from its sidecar files, given by suffix, and from what a metadata file lists for it."""
    rules = reading.rules
    noted = []

    def text_of(suffix: str) -> str:
        key, data = sidecars[suffix]
        try:
            text = read_text(data, key, reading.caption_encoding, rules.checks_encoding)
        except BadSample as error:
            raise BadSample(f"{error}, or set data.caption_encoding") from None
        if text.is_assumed:
            if not rules.assumes_any_bytes and _FAR_FROM_ASCII.search(data):
                raise BadSample(f"its .{suffix} file is not Unicode text")
            noted.append((key, remarks.NOT_UNICODE))
        return text.content

    def caption_of(value: Any) -> str:
        if rules.refuses_lists_of_objects and isinstance(value, list) and any(isinstance(part, dict) for part in value):
            raise BadSample("its caption is a list of JSON objects; make it a text or a list of texts")
        return tidy(value, rules.keeps_json_captions)

    found = {f"its .{suffix} file": caption_of(text_of(suffix)) for suffix in sidecars if suffix != "json"}
    found["the metadata file"] = caption_of(listed)
    found = {where: text for where, text in found.items() if text}
    if len({text.replace("\n", " ") for text in found.values()}) > 1:
        raise BadSample(f"{' and '.join(found)} give different captions; choose one with data.caption_field")
    caption = next(iter(found.values()), "")
    if "json" in sidecars and caption:
        noted.append((sidecars["json"].key, remarks.OUTRANKED))
    elif "json" in sidecars:
        caption = caption_of(caption_in(_json_object(text_of("json")), reading.caption_field))
        if not caption:
            noted.append((sidecars["json"].key, remarks.JSON_WITH_NO_CAPTION))
    return Chosen(caption, noted)
