"""Reading one member of a shard: by its range where that is possible, else from a whole copy in the cache."""

import gzip
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from lit_dreambooth.data.cache.folder import Cache, touch
from lit_dreambooth.data.images import decoding
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.sources import files
from lit_dreambooth.data.sources.files import Info
from lit_dreambooth.data.sources.index import Member, name_of
from lit_dreambooth.errors import RunError
from lit_dreambooth.storage import atomic_file, is_url, redact

_PIECE_BYTES = 2**16


@dataclass
class Shard:
    location: str
    """The location may hold a signature: never store or show it."""
    name: str
    info: Info
    compressed: bool
    end: int = 0
    """This is where the last member of use ends, once unpacked."""
    remake: Callable[[], None] | None = field(default=None, repr=False, compare=False)
    """For a shard that the cache made of a folder, this writes it again from there."""
    _is_damaged: bool = field(default=False, repr=False, compare=False)
    """This is set once a fresh copy has shown the damage to be in the shard itself."""
    _lock: threading.RLock = field(default_factory=threading.RLock, repr=False, compare=False)

    @property
    def identity(self) -> str:
        return name_of(redact(self.location), self.info.size, self.info.stamp)

    @property
    def whole(self) -> bool:
        """Says whether one member cannot be read without the rest."""
        return self.compressed or not self.info.ranges

    def _copy(self, cache: Cache, suffix: str, size: int, fill: Callable[[BinaryIO], None]) -> BinaryIO:
        """Returns the cache's copy of the shard already open, since any job may delete it to make room."""
        path = cache.downloads / f"{self.identity}.{suffix}"
        with self._lock:
            with suppress(FileNotFoundError):
                touch(path)
                return path.open("rb")
            cache.make_room(size)
            with atomic_file(path) as target:
                fill(target)
                target.flush()
                copy = Path(target.name).open("rb")  # noqa: SIM115
            cache.make_room(0)  # Other threads and jobs may have taken the same room.
            return copy

    def open(self, cache: Cache) -> BinaryIO:
        """Opens the shard as it is stored."""
        if is_url(self.location) and self.whole:
            return self._copy(cache, "stored", self.info.size, lambda target: files.download(self.location, target))
        return files.open_file(self.location, self.info.size)

    def _unpack(self, cache: Cache, target: BinaryIO) -> None:
        # In small pieces, to keep all that precedes any damage. Digests tell which members that covers.
        with self.open(cache) as stored, gzip.open(stored) as plain, suppress(EOFError, gzip.BadGzipFile, zlib.error):
            while target.tell() < self.end:
                piece = plain.read1(min(self.end - target.tell(), _PIECE_BYTES))
                if not piece:
                    break
                target.write(piece)

    def forget_copies(self, cache: Cache) -> None:
        for suffix in ("stored", f"{self.end}.tar"):
            with suppress(OSError):
                (cache.downloads / f"{self.identity}.{suffix}").unlink()

    def read(self, member: Member, cache: Cache) -> bytes:
        """Damage in the cache's own files is mended. Only damage in the user's shard raises BadSample."""
        try:
            return self._verified(member, cache)
        except BadSample:
            if self.remake is None and (self._is_damaged or not self.whole):
                raise
        with self._lock:
            with suppress(BadSample):  # Another thread may have mended it meanwhile.
                return self._verified(member, cache)
            return self._read_afresh(member, cache)

    def _read_afresh(self, member: Member, cache: Cache) -> bytes:
        if self.remake is not None:
            self.remake()
        elif not self._is_damaged:
            self.forget_copies(cache)
        try:
            return self._verified(member, cache)
        except BadSample:
            self._is_damaged = True
            if self.remake is None:
                raise
        raise RunError(
            f"The cache's file {self.location} is damaged or gone, and cannot be made again: its images have changed "
            "since the run began, or the cache's disk is full. Run the same command again."
        )

    def _verified(self, member: Member, cache: Cache) -> bytes:
        try:
            if not self.whole:
                data = files.read_range(self.location, member.offset, member.length)
            else:
                with self._unpacked(cache) as file:
                    file.seek(member.offset)
                    data = file.read(member.length)
        except FileNotFoundError:
            raise BadSample(f"its shard {self.name} has gone since the run began") from None
        if decoding.digest(data) != member.digest:
            raise BadSample(
                f"its bytes in {self.name} are not those that were indexed; the shard is damaged or changed"
            )
        return data

    def _unpacked(self, cache: Cache) -> BinaryIO:
        if not self.compressed:
            return self.open(cache)
        return self._copy(cache, f"{self.end}.tar", self.end, lambda target: self._unpack(cache, target))
