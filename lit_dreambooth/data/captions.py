"""Reading captions from text files, JSON and tables, as people save them."""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from lit_dreambooth.data.limits import MAX_CAPTION_CHARACTERS, BadSample
from lit_dreambooth.errors import UserError

TEXT_SUFFIXES = ("txt", "caption")
METADATA_FILES = ("metadata.jsonl", "metadata.csv")
CAPTION_COLUMNS = ("text", "caption", "prompt")
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "image", "image_path", "path")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    # Western text has an accent here and there. A run of such bytes is another script in an unknown code page.
    western = not re.search(rb"[\x80-\xff]{4}", data)
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"] if western else ["utf-8"]:
        try:
            text = data.decode(candidate)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\ufeff", "").rstrip("\x1a")
    raise BadSample(f"the encoding of {name} cannot be told; save it as UTF-8")


def clean(value: Any) -> str:
    """One line of text. A list is taken as tags."""
    if isinstance(value, list):
        value = ", ".join(str(part) for part in value)
    if isinstance(value, dict):
        raise BadSample("its caption is a JSON object; name the text in it with data.caption_field, as in outer.inner")
    text = "" if value is None else str(value)
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise BadSample(f"its caption has {len(text):,} characters, above the limit of {MAX_CAPTION_CHARACTERS:,}")
    text = text.replace("\0", " ").encode(errors="replace").decode()
    return unicodedata.normalize("NFC", " ".join(text.split()))


def suffixes(field: str | None) -> tuple[str, ...]:
    """The endings of the files beside an image that may hold its caption."""
    return (*TEXT_SUFFIXES, "json") if field is None else tuple(dict.fromkeys((field.lower().lstrip("."), "json")))


def _column(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _field(record: Mapping[str, Any], field: str | None) -> Any:
    record = {_column(name): value for name, value in record.items()}
    if field is None:
        return next((record[name] for name in CAPTION_COLUMNS if record.get(name)), None)
    if _column(field) in record:
        return record[_column(field)]
    outer, _, inner = field.removeprefix("json.").partition(".")
    value = record.get(_column(outer))
    return value if not inner else _field(value, inner) if isinstance(value, dict) else None


def parse_json(data: bytes) -> dict[str, Any]:
    """Other programs leave JSON beside images too, so what is no object counts as empty."""
    try:
        record = json.loads(decode(data, "its .json file"))
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its .json file is not valid JSON ({error})") from None
    return record if isinstance(record, dict) else {}


def choose(sidecars: Mapping[str, bytes], field: str | None, listed: Any = None) -> str:
    """An image's caption, from its sidecar files by suffix and from what a metadata file lists for it."""
    found = {
        f"its .{suffix} file": clean(decode(data, f"its .{suffix} file"))
        for suffix, data in sidecars.items()
        if suffix != "json"
    }
    found = {where: text for where, text in (found | {"the metadata file": clean(listed)}).items() if text}
    if len(set(found.values())) > 1:
        raise BadSample(f"{' and '.join(found)} give different captions; choose one with data.caption_field")
    if found or "json" not in sidecars:
        return next(iter(found.values()), "")
    return clean(_field(parse_json(sidecars["json"]), field))


def _json_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise UserError(f"{name}, line {number}: not valid JSON ({error}). Write one object a line.") from None
        if not isinstance(row, dict):
            raise UserError(f'{name}, line {number}: expected an object like {{"file_name": "a.jpg", "text": "..."}}.')
        if row:
            yield number, {_column(key): value for key, value in row.items()}


def _csv_header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """Spreadsheets choose the separator by locale, and people put titles above the header."""
    for number, line in enumerate(lines[:20]):
        readings = [
            (
                separator,
                [_column(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))],
            )
            for separator in ",;\t|"
            if line.strip()
        ]
        for separator, header in sorted(readings, key=lambda reading: -len(reading[1])):
            if len(header) > 1 and set(header) & set(FILE_COLUMNS):
                return number + 1, separator, header
    raise UserError(f"{name} has no header with a file_name column. Start it with the line: file_name,text")


def _csv_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = list(io.StringIO(text, newline=None))
    number = 1
    try:
        start, separator, header = _csv_header(lines, name)
        while not header[-1]:
            header.pop()
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
        number = start + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{name}, line {number}: more cells than the header has. "
                    f"Put double quotes around a caption that holds {separator!r}."
                )
            if any(cell.strip() for cell in cells) and [_column(cell) for cell in cells[: len(header)]] != header:
                yield number, dict(zip(header, cells + [""] * len(header), strict=False))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check its quotes.") from None


def read_metadata(data: bytes, name: str, field: str | None) -> Iterator[tuple[str, Any]]:
    """(file name, caption) for each row of a metadata.jsonl or metadata.csv."""
    try:
        text = decode(data, name)
    except BadSample as error:
        raise UserError(f"Cannot read the captions: {error}.") from None
    columns: dict[str, None] = {}
    for number, row in (_csv_rows if name.lower().endswith(".csv") else _json_rows)(text, name):
        file = next((row[column] for column in FILE_COLUMNS if row.get(column)), None)
        if not isinstance(file, str):
            raise UserError(f"{name}, line {number}: no file_name. Give each row the name of its image.")
        columns.update(dict.fromkeys(row))
        yield file.strip().replace("\\", "/"), _field(row, field)
    if columns and field is None and not columns.keys() & set(CAPTION_COLUMNS):
        raise UserError(
            f"{name} has no column named {', '.join(CAPTION_COLUMNS)}. "
            f"Set data.caption_field to the one with the captions: {', '.join(columns)}."
        )
