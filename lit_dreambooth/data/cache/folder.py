"""The cache folder. Files are named by their content's inputs and appear whole, so jobs share it without locks."""

import fcntl
import os
import re
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage import TEMPORARY_SUFFIX

_ABANDONED_AFTER_SECONDS = 3600
# The user may keep files in the cache folder too. Ours are named by a hash, and no others are ever deleted.
_ENTRY = re.compile(r"[0-9a-f]{32}(\.stored|\.index|(\.\d+)?\.tar)?")
_TEMPORARY = re.compile(rf"\.[0-9a-f]{{32}}[.\w]*\.[0-9a-f]{{12}}{re.escape(TEMPORARY_SUFFIX)}")


def _files(folder: Path | str) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files(entry.path)
            else:
                with suppress(FileNotFoundError):
                    yield entry.path, entry.stat()


def touch(path: Path | str) -> bool:
    """Marks a file as just used, and says whether it exists."""
    try:
        os.utime(path)
    except FileNotFoundError:
        return False
    except OSError:  # Another user's file can still be read.
        return os.path.exists(path)
    return True


class Cache:
    def __init__(self, root: Path, limit_bytes: int) -> None:
        self.root = root
        self.limit_bytes = limit_bytes
        self.encodings = root / "encodings-v1"
        self.downloads = root / "downloads-v1"
        self.packs = root / "packs-v1"
        self.scans = root / "scans-v1"
        self.class_images = root / "class-images-v1"
        self._opened = time.time()
        self._held: dict[Path, BinaryIO] = {}

    def create(self) -> None:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            cause = None if os.access(self.root, os.W_OK) else "no permission"
        except OSError as error:
            cause = error.strerror
        if cause:
            raise UserError(f"Cannot write to the cache folder {self.root} ({cause}). Set data.cache_dir to another.")

    def make_room(self, incoming: int) -> None:
        """Deletes the least recently used encodings and downloads until `incoming` more bytes are within the limit.

        A running job that misses one makes it again.
        """
        found = []
        for folder in (self.encodings, self.downloads):
            for path, status in _files(folder):
                name = os.path.basename(path)
                if _ENTRY.fullmatch(name):
                    in_use = folder == self.encodings and status.st_mtime >= self._opened - 1
                    found.append((in_use, status.st_mtime, status.st_size, path))
                elif _TEMPORARY.fullmatch(name) and status.st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    with suppress(OSError):
                        os.unlink(path)
        excess = sum(size for _, _, size, _ in found) + incoming - self.limit_bytes
        if excess <= 0:
            return
        for _, _, size, path in sorted(found):  # What this job uses goes last, and otherwise the oldest first.
            with suppress(OSError):
                os.unlink(path)
            excess -= size
            if excess <= 0:
                break

    def hold(self, folder: Path, wanted: Collection[str]) -> None:
        """Keeps other jobs from tidying `folder`. If none holds it, first deletes our files whose stem is unwanted."""
        folder.mkdir(parents=True, exist_ok=True)
        if folder in self._held:
            self._held.pop(folder).close()
        # On a file system without locks nothing is ever tidied, which is safe.
        with suppress(OSError):
            lock = (folder / "in-use").open("a+b")
            self._held[folder] = lock
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                for path in folder.iterdir():
                    is_ours = _ENTRY.fullmatch(path.name) or _TEMPORARY.fullmatch(path.name)
                    if is_ours and path.stem not in wanted:
                        path.unlink()
            fcntl.flock(lock, fcntl.LOCK_SH)

    @contextmanager
    def claim(self, work: str) -> Iterator[bool]:
        """Says whether no other job is at that work. A job that dies loses its claim."""
        with ExitStack() as stack:
            is_free = True
            try:
                file = stack.enter_context((self.root / ".claims").open("ab"))
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, zlib.crc32(os.fsencode(work)))
            except BlockingIOError:
                is_free = False
            except OSError:  # With no locks, two jobs may do the same work.
                pass
            yield is_free

    def __del__(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
