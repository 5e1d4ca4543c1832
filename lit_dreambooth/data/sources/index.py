"""The index: where each sample lies in its shard, and all that planning needs to know without reading it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors
import safetensors.numpy

from lit_dreambooth.data.limits import MAX_INDEX_BYTES
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.sources.attachments import KINDS
from lit_dreambooth.data.sources.remarks import Remark, Remarks
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import redact

VERSION = 1
VERSION_WITH_REFERENCES = 2
"""Only an index that has references takes this version, so that earlier releases go on reading the others."""
INDEX_NAME = "lit-dreambooth.index"
IMAGE = "image"
PREFIXES = {IMAGE: "", **{kind: f"{kind}_" for kind in KINDS}}
"""A sample's files are its image and its attachments. Each has the columns of a `Member`, under its prefix."""
_MEMBER_COLUMNS = {"offset": "<i8", "length": "<i4", "digest": "(16,)u1", "origin": "(16,)u1"}
_SAMPLE_COLUMNS = {
    "shard": "<i4",
    "width": "<i4",
    "height": "<i4",
    "repeats": "<i4",
    "text_offset": "<i8",
    "text_length": "<i4",
}
_LINK_COLUMNS = {"first_reference": "<i4", "reference_count": "u1"}
"""A sample may have any number of references, so they lie in a table of their own."""
ROW = np.dtype(
    list((_SAMPLE_COLUMNS | _LINK_COLUMNS).items())
    + [(prefix + column, dtype) for prefix in PREFIXES.values() for column, dtype in _MEMBER_COLUMNS.items()]
)
REFERENCE_ROW = np.dtype([("width", "<i4"), ("height", "<i4"), *_MEMBER_COLUMNS.items()])
_ROWS_AT_ONCE = 4096


class Member(NamedTuple):
    """This is a file's place in an uncompressed tar."""

    offset: int = 0
    length: int = 0
    digest: bytes = bytes(16)
    origin: bytes | None = None
    """This is the digest of the file before `pack` left out its metadata. A resume knows an image by it."""


class Reference(NamedTuple):
    size: tuple[int, int]
    member: Member


def _columns_of(member: Member) -> list[Any]:
    offset, length, digest, origin = member
    return [offset, length, np.frombuffer(digest, np.uint8), np.frombuffer(origin or digest, np.uint8)]


class Record(NamedTuple):
    key: str
    caption: str
    prompt: str
    """The prompt comes from the name of a kohya folder."""
    repeats: int
    size: tuple[int, int]
    members: dict[str, Member]
    """These are its files, by the names in `PREFIXES`."""
    references: Sequence[Reference] = ()


class Skip(NamedTuple):
    key: str
    reason: str
    images: int = 1
    """A lost part of a shard counts as all the images that it held."""


class DamagedIndex(Exception):
    pass


@dataclass
class Index:
    """An index is arrays and a block of text, not objects, so that millions of samples stay small and load at once."""

    rows: np.ndarray
    text: bytes
    shards: list[dict[str, Any]]
    """Each shard has a `name` and a `size`."""
    skipped: list[Skip]
    notes: dict[str, Any] = field(default_factory=dict)
    remarks: Remarks = field(default_factory=Remarks)
    reference_rows: np.ndarray = field(default_factory=lambda: np.empty(0, REFERENCE_ROW))

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def of_shard(cls, shard: dict[str, Any], records: Sequence[Record], skipped: list[Skip]) -> Self:
        rows = []
        references: list[tuple[Any, ...]] = []
        text = bytearray()
        for record in records:
            words = f"{record.key}\0{record.caption}\0{record.prompt}".encode()
            # The values are in the order of ROW's columns.
            row = [0, *record.size, record.repeats, len(text), len(words), len(references), len(record.references)]
            for name in PREFIXES:
                row += _columns_of(record.members.get(name, Member()))
            rows.append(tuple(row))
            references += [(*size, *_columns_of(member)) for size, member in record.references]
            text += words
        reference_rows = np.array(references, REFERENCE_ROW)
        return cls(np.array(rows, ROW), bytes(text), [shard], skipped, reference_rows=reference_rows)

    @classmethod
    def join(cls, parts: Sequence["Index"]) -> Self:
        rows = np.concatenate([np.empty(0, ROW), *(part.rows for part in parts)])
        rows_before = shards_before = text_before = references_before = 0
        for part in parts:
            its_rows = slice(rows_before, rows_before + len(part))
            rows["shard"][its_rows] += shards_before
            rows["text_offset"][its_rows] += text_before
            rows["first_reference"][its_rows] += references_before
            references_before += len(part.reference_rows)
            rows_before += len(part)
            shards_before += len(part.shards)
            text_before += len(part.text)
        shards = [shard for part in parts for shard in part.shards]
        skipped = [skip for part in parts for skip in part.skipped]
        whole = cls(rows, b"".join(part.text for part in parts), shards, skipped)
        whole.reference_rows = np.concatenate([whole.reference_rows, *(part.reference_rows for part in parts)])
        for part in parts:
            whole.remarks.update(part.remarks)
        return whole

    def only_shard(self, number: int) -> "Index":
        """Returns one shard's part, without skips or remarks. Rows and text are in the shards' order."""
        count = self.shards[number]["samples"]
        first = self.shards[number]["first"]
        rows = self.rows[first : first + count].copy()
        start = end = 0
        if count:
            start = rows["text_offset"][0]
            end = rows["text_offset"][-1] + rows["text_length"][-1]
        rows["shard"] = 0
        rows["text_offset"] -= start
        reference_rows = self.reference_rows[_reference_places(rows)]
        rows["first_reference"] = np.cumsum(rows["reference_count"], dtype=int) - rows["reference_count"]
        return Index(rows, self.text[start:end], [self.shards[number]], [], reference_rows=reference_rows)

    def without(self, reasons: Mapping[int, Remark]) -> "Index":
        """Returns the index without those rows, each of which is noted with its reason."""
        noted = Remarks()
        noted.update(self.remarks)
        for row in sorted(reasons):
            noted.add(self.texts(row)[0], reasons[row])
        return replace(self, rows=np.delete(self.rows, sorted(reasons)), remarks=noted)

    def column(self, name: str, column: str) -> np.ndarray:
        """Returns a field of `Member` for that file of every sample. It is zero where a sample has no such file."""
        return self.rows[PREFIXES[name] + column]

    def has(self, kind: str) -> np.ndarray:
        """Says for each sample whether it has that attachment."""
        return self.column(kind, "length") > 0

    def member(self, row: int, name: str = IMAGE) -> Member:
        offset, length, digest = (self.column(name, column)[row] for column in ("offset", "length", "digest"))
        return Member(int(offset), int(length), digest.tobytes())

    @property
    def reference_counts(self) -> np.ndarray:
        return self.rows["reference_count"]

    def references(self, row: int) -> list[Reference]:
        if not self.reference_counts[row]:
            return []
        first = int(self.rows["first_reference"][row])
        return [
            Reference((width, height), Member(offset, length, digest.tobytes(), origin.tobytes()))
            for width, height, offset, length, digest, origin in self.reference_rows[
                first : first + int(self.reference_counts[row])
            ].tolist()
        ]

    def reference_column(self, column: str) -> np.ndarray:
        """Returns that field for all of the samples' references, in the samples' order."""
        return self.reference_rows[column][_reference_places(self.rows)]

    def texts(self, row: int) -> list[str]:
        """Returns a row's key, its caption and its folder's prompt."""
        start = int(self.rows["text_offset"][row])
        return self.text[start : start + int(self.rows["text_length"][row])].decode().split("\0")

    def all_texts(self) -> Iterator[list[str]]:
        for first in range(0, len(self), _ROWS_AT_ONCE):
            rows = self.rows[first : first + _ROWS_AT_ONCE]
            for start, length in zip(rows["text_offset"].tolist(), rows["text_length"].tolist(), strict=True):
                yield self.text[start : start + length].decode().split("\0")

    def to_bytes(self) -> bytes:
        """Returns a safetensors file with a tensor for each column, the text, JSON about the whole, and a checksum."""
        counts = np.bincount(self.rows["shard"], minlength=len(self.shards))
        shards = [
            shard | {"first": int(end - count), "samples": int(count)}
            for shard, count, end in zip(self.shards, counts, counts.cumsum(), strict=True)
        ]
        about = {"version": VERSION, "shards": shards, "skipped": self.skipped, "notes": self.notes}
        about["remarks"] = self.remarks.to_json()
        columns = {name: self.rows[name] for name in ROW.names or () if name not in _LINK_COLUMNS}
        if len(self.reference_rows):
            about["version"] = VERSION_WITH_REFERENCES
            columns["reference_count"] = self.reference_counts
            columns |= {f"reference_{name}": self.reference_column(name) for name in REFERENCE_ROW.names or ()}
        tensors = {name: np.ascontiguousarray(column) for name, column in columns.items()}
        tensors["text"] = np.frombuffer(self.text, np.uint8)
        tensors["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        return safetensors.numpy.save(tensors | {"checksum": _checksum(tensors)})

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        try:
            tensors = safetensors.numpy.load(data)
            about = json.loads(tensors["about"].tobytes())
            if about["version"] > VERSION_WITH_REFERENCES:
                raise UserError(
                    f"{name} has version {about['version']}, newer than this release. Upgrade lit-dreambooth."
                )
            if not np.array_equal(tensors.pop("checksum"), _checksum(tensors)):
                raise DamagedIndex
            rows = np.zeros(len(tensors["shard"]), ROW)
            for column in _SAMPLE_COLUMNS:
                rows[column] = tensors.pop(column)
            for name, prefix in PREFIXES.items():
                # An index may be older than a kind of attachment. With no origins, its files are their own.
                if name == IMAGE or f"{prefix}digest" in tensors:
                    tensors.setdefault(f"{prefix}origin", tensors[f"{prefix}digest"])
                    for column in _MEMBER_COLUMNS:
                        rows[prefix + column] = tensors.pop(prefix + column)
            counts = rows["reference_count"] = tensors.get("reference_count", rows["reference_count"])
            rows["first_reference"] = np.cumsum(counts, dtype=int) - counts
            reference_rows = np.zeros(counts.sum(dtype=int), REFERENCE_ROW)
            for column in REFERENCE_ROW.names or () if len(reference_rows) else ():
                reference_rows[column] = tensors[f"reference_{column}"]
            skipped = [Skip(*skip) for skip in about["skipped"]]
            remarks = Remarks.from_json(about.get("remarks", []))
            text = tensors["text"].tobytes()
            return cls(rows, text, about["shards"], skipped, about["notes"], remarks, reference_rows)
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
            raise DamagedIndex from None


def _reference_places(rows: np.ndarray) -> np.ndarray:
    """Gives the places of those samples' references in their table."""
    counts = rows["reference_count"].astype(int)
    return np.repeat(rows["first_reference"] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


def read_index(location: str) -> Index:
    """Reads a pack's index. It raises FileNotFoundError or DamagedIndex."""
    name = redact(location)

    def check_size(size: int) -> None:
        if size > MAX_INDEX_BYTES:
            limit = MAX_INDEX_BYTES // 2**30
            raise UserError(f"{name} is above the limit of {limit} GiB. Pack the images as several smaller sets.")

    return Index.from_bytes(files.read(location, check_size), name)


def read_cached_index(path: Path) -> Index | None:
    """Returns None for an index that must be made again. In the cache, a version that is too new can only be damage."""
    with suppress(FileNotFoundError, DamagedIndex, UserError):
        return read_index(str(path))
    return None


def _checksum(tensors: dict[str, np.ndarray]) -> np.ndarray:
    total = hashlib.sha256()
    for name in sorted(tensors):
        total.update(tensors[name].reshape(-1).data)
    return np.frombuffer(total.digest(), np.uint8)


def name_of(*parts: object) -> str:
    """Returns a file name that changes with any of `parts`, which are plain values with a stable repr."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
