"""The folder or bucket that `pack` writes to. Only files that a `pack` wrote there are replaced or deleted."""

import functools
import re
import tarfile
import tempfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.sources import files, shards
from lit_dreambooth.data.sources.files import Listing
from lit_dreambooth.data.sources.index import INDEX_NAME, DamagedIndex, Index, read_index
from lit_dreambooth.data.sources.naming import is_litter, is_shard
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool
from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import TEMPORARY_SUFFIX, atomic_file, filesystem, is_url, redact, write_atomic

UNFINISHED_NAME = "lit-dreambooth.unfinished"
PARTS_FOLDER = ".lit-dreambooth"
"""This folder holds an index for each finished shard, so that an interrupted `pack` can go on."""
_UNFINISHED_TEXT = b"Run the same `lit-dreambooth pack` command again to finish this folder.\n"
_SHARD_NAME = re.compile(r"\d{6,}\.tar")
_PART_NAME = re.compile(r"\d{6,}\.tar\.index")
_TEMPORARY_SHARD = re.compile(rf"\.\d{{6,}}\.tar\.[0-9a-f]{{12}}{re.escape(TEMPORARY_SUFFIX)}")
_INDEX_HEADER_BYTES = 2048


def _listing(location: str) -> Listing:
    try:
        return files.list_folder(location)
    except FileNotFoundError:
        return Listing([], {})


class Destination:
    """Making a Destination refuses a folder in which a file of the user's is in the way, and changes nothing.

    Names prove nothing, so a file is known for ours by its content. `stems` gives the members' names of the
    images that are about to be packed.
    """

    def __init__(self, location: str, stems: Callable[[], Collection[str]]) -> None:
        self.location = location
        self._fs, self._path = filesystem(location)
        self._stems = functools.cache(stems)
        listing = _listing(location)
        self._files = listing.files
        for name in (*listing.folders, *listing.special):
            if name in (INDEX_NAME, UNFINISHED_NAME) or _SHARD_NAME.fullmatch(name):
                raise self._in_the_way(name)
        if PARTS_FOLDER in (*listing.files, *listing.special):
            raise self._in_the_way(PARTS_FOLDER)
        self._check_records()
        self._index = self._stored_index(INDEX_NAME)
        self._numbers = {shard["name"]: n for n, shard in enumerate(self._index.shards if self._index else [])}
        # Training would read a stranger's shard along with ours, so any name is in the way.
        self._shards = sorted(name for name in self._files if is_shard(name) and not is_litter(name))
        with Pool(REQUESTS_AT_ONCE) as pool:
            for name, is_ours in zip(self._shards, pool.map(self._is_our_shard, self._shards), strict=True):
                if not is_ours:
                    raise self._in_the_way(name)

    def _in_the_way(self, name: str) -> UserError:
        return UserError(
            f"{redact(self.location)} holds {name}, which `pack` did not write there, or which has changed since. "
            "Move it away, or use a new folder."
        )

    def _at(self, name: str) -> str:
        return files.join(self.location, name)

    def _start_of(self, name: str, length: int) -> bytes:
        try:
            return files.read_range(self._at(name), 0, length) if files.stat(self._at(name)).size else b""
        except FileNotFoundError:  # A link to nothing.
            raise self._in_the_way(name) from None

    def _has_our_mark(self) -> bool:
        # One more byte is read, so that a longer file does not pass.
        return self._start_of(UNFINISHED_NAME, len(_UNFINISHED_TEXT) + 1) == _UNFINISHED_TEXT

    def _check_records(self) -> None:
        if UNFINISHED_NAME in self._files and not self._has_our_mark():
            raise self._in_the_way(UNFINISHED_NAME)
        parts = _listing(self._at(PARTS_FOLDER))
        for name in filter(_PART_NAME.fullmatch, (*parts.folders, *parts.special)):
            raise self._in_the_way(f"{PARTS_FOLDER}/{name}")
        names = [f"{PARTS_FOLDER}/{name}" for name in parts.files if _PART_NAME.fullmatch(name)]
        if INDEX_NAME in self._files:
            names.append(INDEX_NAME)
        with Pool(REQUESTS_AT_ONCE) as pool:
            starts = pool.map(lambda name: self._start_of(name, _INDEX_HEADER_BYTES), names)
            for name, start in zip(names, starts, strict=True):
                # The header is enough: an index that is damaged further on is still ours to write again.
                if b'"mask_digest":{"dtype":"U8"' not in start:
                    raise self._in_the_way(name)

    def _stored_index(self, name: str) -> Index | None:
        with suppress(FileNotFoundError, DamagedIndex):
            return read_index(self._at(name))
        return None

    def _records(self, name: str) -> list[Index]:
        """Returns what we noted when we wrote the shard `name`."""
        found = [self._stored_index(f"{PARTS_FOLDER}/{name}.index")]
        if self._index is not None and name in self._numbers:
            found.append(self._index.only_shard(self._numbers[name]))
        return [record for record in found if record is not None]

    def _first_stem(self, name: str) -> str | None:
        """Returns the stem of a tar's first member.

        It is empty for a tar with no member, and None for any other file.
        """
        start = self._start_of(name, tarfile.BLOCKSIZE)
        if not any(start):
            return "" if files.stat(self._at(name)).size <= shards.END_MARK_BYTES else None
        with suppress(tarfile.HeaderError):
            return tarfile.TarInfo.frombuf(start, "utf-8", "replace").name.partition(".")[0] or None
        return None

    def _matches(self, name: str, stem: str, record: Index) -> bool:
        """A shard that was cut short is ours to mend. One that has grown holds something of the user's."""
        size = files.stat(self._at(name)).size
        if size > record.shards[0]["size"]:
            return False
        if not stem or not len(record):
            return not stem
        first = record.member(0)
        if stem != shards.member_stem(record.texts(0)[0]):
            return False
        if size < first.offset + first.length:
            return True
        return decoding.digest(files.read_range(self._at(name), first.offset, first.length)) == first.digest

    def _is_our_shard(self, name: str) -> bool:
        stem = self._first_stem(name) if _SHARD_NAME.fullmatch(name) else None
        if stem is None:
            return False
        records = self._records(name)
        if records:
            return any(self._matches(name, stem, record) for record in records)
        # A kill between a shard and its record leaves none, and so does a damaged index.
        lost_its_record = UNFINISHED_NAME in self._files or (INDEX_NAME in self._files and self._index is None)
        return lost_its_record and (not stem or stem in self._stems())

    def _attempt(self, change: Callable[[], object]) -> None:
        if is_url(self.location):
            files.remotely(self.location, change)
        else:
            change()

    def _write(self, name: str, data: bytes) -> None:
        self._attempt(lambda: write_atomic(self._at(name), data))

    def _remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._attempt(lambda: self._fs.rm_file(f"{self._path}/{name}"))

    def begin(self) -> None:
        """Marks the folder as unfinished. From here until `finish`, training refuses the folder."""
        self._write(UNFINISHED_NAME, _UNFINISHED_TEXT)
        # A copy of a pack may lack the hidden folder, and its index is then the only record of the shards.
        noted = _listing(self._at(PARTS_FOLDER)).files
        for name in self._shards:
            if self._index is not None and name in self._numbers and f"{name}.index" not in noted:
                self._write(f"{PARTS_FOLDER}/{name}.index", self._index.only_shard(self._numbers[name]).to_bytes())
        self._remove(INDEX_NAME)

    def finished(self, name: str, chunk_name: str) -> Index | None:
        """Returns the index of the shard `name`, if it already has the content that `chunk_name` stands for."""
        part = self._stored_index(f"{PARTS_FOLDER}/{name}.index") if name in self._files else None
        if part is None or part.notes != {"chunk": chunk_name}:
            return None
        info = self._files[name] or files.stat(self._at(name))
        return part if part.shards[0]["size"] == info.size else None

    def add(self, name: str, chunk_name: str, samples: Iterable[shards.Sample | shards.Skip]) -> Index:
        self._remove_shard(name)
        if is_url(self.location):
            with tempfile.NamedTemporaryFile(suffix=".tar") as local:
                part = shards.write(samples, local.file, name)  # type: ignore[arg-type]
                local.flush()
                self._attempt(lambda: self._fs.put_file(local.name, f"{self._path}/{name}"))
        else:
            with atomic_file(Path(self._path, name)) as target:
                part = shards.write(samples, target, name)
        part.notes = {"chunk": chunk_name}
        self._write(f"{PARTS_FOLDER}/{name}.index", part.to_bytes())
        return part

    def _remove_shard(self, name: str) -> None:
        """The record goes last, so that a kill never leaves an old shard that nothing shows to be ours."""
        if name in self._files:
            self._remove(name)
        self._remove(f"{PARTS_FOLDER}/{name}.index")

    def finish(self, index: Index) -> None:
        for name in set(self._shards) - {shard["name"] for shard in index.shards}:
            self._remove_shard(name)
        for name in self._files:
            if _TEMPORARY_SHARD.fullmatch(name) and self._first_stem(name) in self._stems():
                self._remove(name)
        self._write(INDEX_NAME, index.to_bytes())
        self._remove(UNFINISHED_NAME)
