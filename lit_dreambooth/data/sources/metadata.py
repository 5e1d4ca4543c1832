"""Metadata files, which list the captions of many images: JSON Lines, CSV, JSON and Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

from lit_dreambooth.data.limits import MAX_METADATA_BYTES, MAX_PARQUET_ROWS, BadSample, check_size
from lit_dreambooth.data.sources.reading import Reading
from lit_dreambooth.data.sources.remarks import Remark
from lit_dreambooth.data.sources.text import read_text
from lit_dreambooth.errors import UserError

METADATA_FILES = ("metadata.jsonl", "metadata.csv")
OPTIONAL_FILES = ("metadata.json", "metadata.parquet")
"""Other programs use these names too, so they give only the captions that nothing else gives."""
CAPTION_COLUMNS = ("text", "caption", "prompt")
FILE_COLUMNS = ("file_name", "filename", "image_file_name", "file", "image", "image_path", "path")
_HEADER_WITHIN_LINES = 20
_SEPARATORS = ",;\t|"
_SPLIT_IT = "Spread the images over subfolders, each with a metadata file of its own."


class TooLarge(UserError):
    """A metadata file is above a limit."""


class Unreadable(UserError):
    """A metadata file that may well hold captions cannot be read."""


class Table(NamedTuple):
    rows: Iterator[tuple[str, Any]]
    """Each row is an image's file name and its caption."""
    is_assumed: bool
    """This is true where a stored run reads a file that is not Unicode as Windows-1252."""


def size_check(name: str) -> Callable[[int], None]:
    """Gives a function that refuses the file `name` at a size in bytes above the limit."""

    def check(size: int) -> None:
        try:
            check_size(size, MAX_METADATA_BYTES, name)
        except BadSample as error:
            raise TooLarge(f"{error}. {_SPLIT_IT}") from None

    return check


def _column(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def caption_in(record: Mapping[str, Any], field: str | None) -> Any:
    record = {_column(name): value for name, value in record.items()}
    if field is None:
        return next((record[name] for name in CAPTION_COLUMNS if record.get(name)), None)
    if _column(field) in record:
        return record[_column(field)]
    outer, _, inner = field.removeprefix("json.").partition(".")
    value = record.get(_column(outer))
    if not inner:
        return value
    return caption_in(value, inner) if isinstance(value, dict) else None


def _lines(text: str) -> Iterator[str]:
    """Splits a text into lines. `splitlines` would also cut at characters that JSON allows inside a string."""
    return (found[1] + "\n" for found in re.finditer(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n|\Z)", text))


def _json_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(_lines(text), 1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError) as error:
            raise Unreadable(f"{name}, line {number}: not valid JSON ({error}). Write one object a line.") from None
        if not isinstance(row, dict):
            raise UserError(f'{name}, line {number}: expected an object like {{"file_name": "a.jpg", "text": "..."}}.')
        if row:
            yield number, {_column(key): value for key, value in row.items()}


def _header_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [_column(cell) for cell in cells]


def _csv_header(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """Returns the header's line number, the separator and the columns.

    Spreadsheets choose the separator by locale, and people put titles above the header.
    """
    for number, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        if not line.strip():
            continue
        readings = [(separator, _header_cells(line, separator)) for separator in _SEPARATORS]
        for separator, header in sorted(readings, key=lambda reading: -len(reading[1])):
            if len(header) > 1 and set(header) & set(FILE_COLUMNS):
                return number + 1, separator, header
    raise UserError(f"{name} has no header with a file_name column. Start it with the line: file_name,text")


def _csv_rows(text: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    lines = list(_lines(text))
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
            repeats_header = [_column(cell) for cell in cells[: len(header)]] == header
            if any(cell.strip() for cell in cells) and not repeats_header:
                yield number, dict(zip_longest(header, cells[: len(header)], fillvalue=""))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {number}: not valid CSV ({error}). Check its quotes.") from None


def _json_document_rows(text: str, name: str, reading: Reading) -> Iterator[tuple[int, dict[str, Any]]]:
    """Reads a list of rows, a row on each line, or an object by file name as kohya and ai-toolkit have it."""
    try:
        document = json.loads(text) if text.strip() else []
    except (ValueError, RecursionError) as error:
        if not (reading.rules.checks_metadata and getattr(error, "msg", "") == "Extra data"):
            raise Unreadable(f"{name} is not valid JSON ({error}). Mend it.") from None
        document = [row for _, row in _json_rows(text, name)]
    if isinstance(document, dict):
        is_one_row = reading.rules.checks_metadata and not set(FILE_COLUMNS).isdisjoint(map(_column, document))
        named = (_named_row(file, value, reading.caption_field) for file, value in document.items())
        document = [document] if is_one_row else list(named)
    if not isinstance(document, list) or not document or not all(isinstance(row, dict) for row in document):
        raise UserError(f'{name} must look like [{{"file_name": "a.jpg", "text": "..."}}] or {{"a.jpg": "..."}}.')
    for number, row in enumerate(document, 1):
        yield number, {_column(key): value for key, value in row.items()}


def _named_row(file: str, value: Any, field: str | None) -> dict[str, Any]:
    if not isinstance(value, dict):
        return {"file_name": file, field or "text": value}
    if field is None and isinstance(value.get("tags"), str):
        # kohya trains on the caption followed by the tags.
        parts = [caption_in(value, None), value["tags"]]
        return {"file_name": file, "text": ", ".join(str(part) for part in parts if part)}
    return value | {"file_name": file}


def _parquet_rows(data: bytes, name: str, field: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Unreadable(f"{name} needs the parquet extra: pip install '.[parquet]' in the checkout.") from None
    wanted = {*FILE_COLUMNS, *CAPTION_COLUMNS}
    if field is not None:
        wanted |= {_column(field), _column(field.removeprefix("json.").partition(".")[0])}
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data))
        about = file.metadata
        # A small file may unpack to any size, so the limits are held against what it declares.
        if about.num_rows > MAX_PARQUET_ROWS:
            raise TooLarge(f"{name} has {about.num_rows:,} rows, above the limit of {MAX_PARQUET_ROWS:,}. {_SPLIT_IT}")
        check = size_check(f"{name}, once unpacked,")
        check(sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups)))
        names = file.schema_arrow.names
        unread = dict.fromkeys(map(_column, names))
        columns = [one for one in names if _column(one) in wanted]
        # A value that repeats is declared only once, so a first pass measures the rows and keeps none.
        for size in accumulate(batch.nbytes for batch in file.iter_batches(64, columns=columns)):
            check(size)
        rows = (row for batch in file.iter_batches(4096, columns=columns) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield number, unread | {_column(key): value for key, value in row.items()}
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise Unreadable(f"{name} is not valid Parquet ({error}). Write it again.") from None


def _captions(
    rows: Iterable[tuple[int, dict[str, Any]]], name: str, unit: str, field: str | None
) -> Iterator[tuple[str, Any]]:
    columns: dict[str, None] = {}
    has_words = False
    for number, row in rows:
        file = next((row[column] for column in FILE_COLUMNS if row.get(column)), None)
        if not isinstance(file, str):
            raise UserError(f"{name}, {unit} {number}: no file_name. Give each row the name of its image.")
        columns.update(dict.fromkeys(row))
        has_words = has_words or any(isinstance(one, str) and " " in one and one != file for one in row.values())
        yield file.strip().replace("\\", "/"), caption_in(row, field)
    if columns and field is None and not columns.keys() & set(CAPTION_COLUMNS):
        raise (Unreadable if has_words else UserError)(
            f"{name} has no column named {', '.join(CAPTION_COLUMNS)}. "
            f"Set data.caption_field to the one with the captions: {', '.join(columns)}."
        )


def read_table(data: bytes, name: str, reading: Reading) -> Table:
    """Reads a metadata file of the kind that its name ends with."""
    field = reading.caption_field
    kind = name.rpartition(".")[2].lower()
    if kind == "parquet":
        return Table(_captions(_parquet_rows(data, name, field), name, "row", field), False)
    try:
        text = read_text(data, name, reading.caption_encoding, reading.rules.checks_encoding)
    except BadSample as error:
        raise Unreadable(f"Cannot read the captions: {error}, or set data.caption_encoding.") from None
    if kind == "json":
        return Table(_captions(_json_document_rows(text.content, name, reading), name, "row", field), text.is_assumed)
    rows = _csv_rows(text.content, name) if kind == "csv" else _json_rows(text.content, name)
    return Table(_captions(rows, name, "line", field), text.is_assumed)


def cannot_be_read(error: UserError) -> Remark:
    return Remark("Metadata files that cannot be read are not used", str(error))


def lacks_caption(key: str, error: Unreadable) -> UserError:
    return UserError(f"{error} Or, to train without its captions, remove that file: {key} has no other.")
