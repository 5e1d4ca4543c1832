"""The folder or bucket that `pack` writes to."""

import functools
import re
import tarfile
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import BinaryIO, cast

from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.sources import files, shards
from lit_dreambooth.data.sources.index import INDEX_NAME, DamagedIndex, Index, read_index
from lit_dreambooth.data.sources.naming import is_litter, is_shard
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool
from lit_dreambooth.run import Run
from lit_dreambooth.storage import TEMPORARY_SUFFIX

UNFINISHED_NAME = "lit-dreambooth.unfinished"
PARTS_FOLDER = ".lit-dreambooth"
"""This folder holds an index for each finished shard, so that an interrupted `pack` can go on."""
_UNFINISHED_TEXT = b"Run the same `lit-dreambooth pack` command again to finish this folder.\n"
_SHARD = r"\d{6,}\.tar"
_PART = rf"{re.escape(PARTS_FOLDER)}/{_SHARD}\.index"
_TEMPORARY_SHARD = rf"\.{_SHARD}\.[0-9a-f]{{12}}{re.escape(TEMPORARY_SUFFIX)}"
_INDEX_HEADER_BYTES = 2048


def _part_of(shard: str) -> str:
    return f"{PARTS_FOLDER}/{shard}.index"


class Destination(Run):
    """Shards are not entered in the folder's record: their indexes list them, as a manifest lists a checkpoint's files.

    Making a Destination refuses a folder in which a file of the user's is in the way, and changes nothing. `stems`
    gives the members' names of the images that are about to be packed.
    """

    def __init__(self, location: str, stems: Callable[[], Collection[str]]) -> None:
        super().__init__(location, "DEST")
        self._stems = functools.cache(stems)
        self._refuse_foreign(self.find([re.escape(INDEX_NAME), re.escape(UNFINISHED_NAME), _PART]))
        self._index = self._stored_index(INDEX_NAME)
        self._numbers = {shard["name"]: n for n, shard in enumerate(self._index.shards if self._index else [])}
        # Training would read a stranger's shard along with ours, so any name is in the way.
        self._shards = {name for name in self.names() if is_shard(name) and not is_litter(name)}
        self._refuse_foreign(sorted(self._shards))

    def _refuse_foreign(self, names: list[str]) -> None:
        with Pool(REQUESTS_AT_ONCE) as pool:
            self.refuse([name for name, is_ours in zip(names, pool.map(self.owns, names), strict=True) if not is_ours])

    def objection_to(self, name: str) -> str:
        return "was not written there by `pack`, or has changed since"

    def owns(self, name: str) -> bool:
        if name == UNFINISHED_NAME:
            # One more byte is read, so that a longer file does not pass.
            return self.head(name, len(_UNFINISHED_TEXT) + 1) == _UNFINISHED_TEXT
        if name == INDEX_NAME or re.fullmatch(_PART, name):
            # The header is enough: an index that is damaged further on is still ours to write again.
            return b'"mask_digest":{"dtype":"U8"' in (self.head(name, _INDEX_HEADER_BYTES) or b"")
        stem = self._first_stem(name) if re.fullmatch(_SHARD, name) else None
        if stem is None:
            return False
        parts = [part for part in (self._stored_index(_part_of(name)), self._in_index(name)) if part is not None]
        if parts:
            return any(self._matches(name, stem, part) for part in parts)
        # A kill between a shard and its part leaves none, and so does a damaged index.
        lost_its_part = self.exists(UNFINISHED_NAME) or (self.exists(INDEX_NAME) and self._index is None)
        return lost_its_part and (not stem or stem in self._stems())

    def _at(self, name: str) -> str:
        return files.join(self._given, name)

    def _stored_index(self, name: str) -> Index | None:
        with suppress(FileNotFoundError, DamagedIndex):
            return read_index(self._at(name))
        return None

    def _in_index(self, name: str) -> Index | None:
        return self._index.only_shard(self._numbers[name]) if self._index and name in self._numbers else None

    def _first_stem(self, name: str) -> str | None:
        """Returns the stem of a tar's first member. It is empty for a tar with none, and None for any other file."""
        start = self.head(name, shards.END_MARK_BYTES + 1)
        if start is None:
            return None
        if not any(start):
            return "" if len(start) <= shards.END_MARK_BYTES else None
        with suppress(tarfile.HeaderError):
            header = tarfile.TarInfo.frombuf(start[: tarfile.BLOCKSIZE], "utf-8", "replace")
            return header.name.partition(".")[0] or None
        return None

    def _matches(self, name: str, stem: str, part: Index) -> bool:
        """A shard that was cut short is ours to mend. One that has grown holds something of the user's."""
        size = files.stat(self._at(name)).size
        if size > part.shards[0]["size"]:
            return False
        if not stem or not len(part):
            return not stem
        first = part.member(0)
        if stem != shards.member_stem(part.texts(0)[0]):
            return False
        if size < first.offset + first.length:
            return True
        return decoding.digest(files.read_range(self._at(name), first.offset, first.length)) == first.digest

    def begin(self) -> None:
        """Marks the folder as unfinished. From here until `finish`, training refuses the folder."""
        self.write(UNFINISHED_NAME, _UNFINISHED_TEXT)
        # A copy of a pack may lack the hidden folder, and its index is then all that lists the shards.
        noted = set(self.find([_PART]))
        for name in self._shards:
            if _part_of(name) not in noted and (part := self._in_index(name)) is not None:
                self.write(_part_of(name), part.to_bytes())
        self.remove(INDEX_NAME)

    def finished(self, name: str, chunk_name: str) -> Index | None:
        """Returns the index of the shard `name`, if it already has the content that `chunk_name` stands for."""
        part = self._stored_index(_part_of(name)) if name in self._shards else None
        if part is None or part.notes != {"chunk": chunk_name}:
            return None
        return part if part.shards[0]["size"] == files.stat(self._at(name)).size else None

    def add(self, name: str, chunk_name: str, samples: Iterable[shards.Sample | shards.Skip]) -> Index:
        self._remove_shard(name)
        with self.create(name) as target:
            part = shards.write(samples, cast(BinaryIO, target), name)
        part.notes = {"chunk": chunk_name}
        self.write(_part_of(name), part.to_bytes())
        return part

    def _remove_shard(self, name: str) -> None:
        """The part goes last, so that a kill never leaves an old shard that nothing shows to be ours."""
        if name in self._shards:
            self.remove(name)
        self.remove(_part_of(name))

    def finish(self, index: Index) -> None:
        for name in self._shards - {shard["name"] for shard in index.shards}:
            self._remove_shard(name)
        for name in self.find([_TEMPORARY_SHARD]):
            if self._first_stem(name) in self._stems():
                self.remove(name)
        self.write(INDEX_NAME, index.to_bytes())
        self.remove(UNFINISHED_NAME)
