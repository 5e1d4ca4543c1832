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
ROW = np.dtype(
    list(_SAMPLE_COLUMNS.items())
    + [(prefix + column, dtype) for prefix in PREFIXES.values() for column, dtype in _MEMBER_COLUMNS.items()]
)
_ROWS_AT_ONCE = 4096


class Member(NamedTuple):
    """This is a file's place in an uncompressed tar."""

    offset: int = 0
    length: int = 0
    digest: bytes = bytes(16)
    origin: bytes | None = None
    """This is the digest of the file before `pack` left out its metadata. A resume knows an image by it."""


class Record(NamedTuple):
    key: str
    caption: str
    prompt: str
    """The prompt comes from the name of a kohya folder."""
    repeats: int
    size: tuple[int, int]
    members: dict[str, Member]
    """These are its files, by the names in `PREFIXES`."""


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

    def __len__(self) -> int:
        return len(self.rows)

    @classmethod
    def of_shard(cls, shard: dict[str, Any], records: Sequence[Record], skipped: list[Skip]) -> Self:
        rows = []
        text = bytearray()
        for record in records:
            words = f"{record.key}\0{record.caption}\0{record.prompt}".encode()
            # The values are in the order of ROW's columns.
            row: list[Any] = [0, *record.size, record.repeats, len(text), len(words)]
            for name in PREFIXES:
                offset, length, digest, origin = record.members.get(name, Member())
                row += [offset, length, np.frombuffer(digest, np.uint8), np.frombuffer(origin or digest, np.uint8)]
            rows.append(tuple(row))
            text += words
        return cls(np.array(rows, ROW), bytes(text), [shard], skipped)

    @classmethod
    def join(cls, parts: Sequence["Index"]) -> Self:
        rows = np.concatenate([np.empty(0, ROW), *(part.rows for part in parts)])
        rows_before = shards_before = text_before = 0
        for part in parts:
            its_rows = slice(rows_before, rows_before + len(part))
            rows["shard"][its_rows] += shards_before
            rows["text_offset"][its_rows] += text_before
            rows_before += len(part)
            shards_before += len(part.shards)
            text_before += len(part.text)
        shards = [shard for part in parts for shard in part.shards]
        skipped = [skip for part in parts for skip in part.skipped]
        whole = cls(rows, b"".join(part.text for part in parts), shards, skipped)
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
        return Index(rows, self.text[start:end], [self.shards[number]], [])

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
        tensors = {name: np.ascontiguousarray(self.rows[name]) for name in ROW.names or ()}
        tensors["text"] = np.frombuffer(self.text, np.uint8)
        tensors["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        return safetensors.numpy.save(tensors | {"checksum": _checksum(tensors)})

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Self:
        try:
            tensors = safetensors.numpy.load(data)
            about = json.loads(tensors["about"].tobytes())
            if about["version"] > VERSION:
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
            skipped = [Skip(*skip) for skip in about["skipped"]]
            remarks = Remarks.from_json(about.get("remarks", []))
            text = tensors["text"].tobytes()
            return cls(rows, text, shards=about["shards"], skipped=skipped, notes=about["notes"], remarks=remarks)
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
            raise DamagedIndex from None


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
