"""A folder on disk or in a bucket. Each file appears whole or not at all."""

import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO, Any

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.run.names import join

BLOCK_BYTES = 1 << 22


def checksum_of(file: IO[bytes]) -> str:
    """Gives the size and the CRC-32, which tell a file that was changed from the one that was written."""
    size = 0
    crc = 0
    while block := file.read(BLOCK_BYTES):
        size += len(block)
        crc = zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"


class Folder:
    def __init__(self, location: str, key: str = "output_dir") -> None:
        """`key` is the setting that names the folder, for error messages."""
        self.key = key
        self.name = (storage.redact(location) if storage.is_url(location) else location).rstrip("/")
        if storage.is_http(location):
            raise UserError(f"{key}: {self.name} cannot be written to. Give a path, or an s3:// or gs:// URL.")
        self.is_remote = storage.is_url(location) and not location.startswith("file://")
        self._given = location
        if location.startswith(("s3://", "gs://", "gcs://")):
            self.root = location.partition("://")[2].rstrip("/")
        else:
            self.fs, self.root = storage.filesystem(location)

    @cached_property
    def fs(self) -> Any:
        """A bucket's client looks for credentials on the network, so it is made only when it is used."""
        return storage.filesystem(self._given)[0]

    def _path(self, relative: str) -> str:
        return f"{self.root}/{relative.lstrip('/')}".rstrip("/")

    @property
    def location(self) -> str:
        """Names the folder from any working directory."""
        return self.name if self.is_remote else self.root

    def check_writable(self) -> None:
        """Refuses a folder that cannot be written to. The test leaves nothing behind."""
        try:
            if self.is_remote:
                name = storage.temporary_name("write-test")
                self.write(name, b"")
                self.remove(name)
            else:
                nearest = next(path for path in (Path(self.root), *Path(self.root).parents) if path.exists())
                tempfile.TemporaryFile(dir=nearest).close()
        except Exception as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(
                f"{self.key}: cannot write to {self.name} ({reason}). Choose a folder that you may write to."
            ) from error

    # ---- Reading ----

    def exists(self, relative: str) -> bool:
        """A link counts, even if it leads nowhere."""
        if not self.is_remote:
            return os.path.lexists(self._path(relative))
        return bool(storage.retrying(lambda: self.fs.exists(self._path(relative))))

    def is_file(self, relative: str) -> bool:
        if not self.is_remote:
            return os.path.isfile(self._path(relative))
        try:  # fsspec's own `isfile` takes a failed request for a missing file.
            return bool(storage.retrying(lambda: self.fs.info(self._path(relative)))["type"] == "file")
        except FileNotFoundError:
            return False

    def blocks_folder(self, relative: str) -> bool:
        """Says whether something other than a folder has that name. In a bucket, both can."""
        return not self.is_remote and self.exists(relative) and not os.path.isdir(self._path(relative))

    def names(self, relative: str = "") -> list[str]:
        path = self._path(relative)
        try:
            if not self.is_remote:
                return sorted(os.listdir(path))
            listed = {found.rstrip("/") for found in storage.retrying(lambda: self.fs.ls(path, detail=False))}
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(found.rpartition("/")[2] for found in listed - {path})

    def find(self, patterns: Iterable[str]) -> list[str]:
        """Gives what has a name of those patterns, and what is no folder where they need one."""
        names = cache(self.names)

        def below(folder: str, parts: list[str]) -> Iterator[str]:
            for name in names(folder):
                if not re.fullmatch(parts[0], name):
                    continue
                if len(parts) == 1 or self.blocks_folder(join(folder, name)):
                    yield join(folder, name)
                else:
                    yield from below(join(folder, name), parts[1:])

        return sorted({found for pattern in patterns for found in below("", pattern.split("/"))})

    def read(self, relative: str) -> bytes | None:
        try:
            return bytes(storage.retrying(lambda: self.fs.cat_file(self._path(relative))))
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            return None

    def head(self, relative: str, size: int) -> bytes | None:
        """Gives the first bytes of a file, or None if there is no file of that name."""

        def read() -> bytes:
            with self.fs.open(self._path(relative), "rb", cache_type="none") as file:
                return bytes(file.read(size))

        try:
            return storage.retrying(read) if self.is_file(relative) else None
        except FileNotFoundError:  # A live run has just pruned it.
            return None

    def checksum(self, relative: str) -> str:
        def read() -> str:
            with self.fs.open(self._path(relative), "rb") as file:
                return checksum_of(file)

        return storage.retrying(read)

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="lit-dreambooth-")

    def local(self, relative: str) -> Path:
        """Returns the file's path on this machine. A bucket's is downloaded once, and kept until `forget_downloads`."""
        if not self.is_remote:
            return Path(self._path(relative))
        path = Path(self._scratch.name) / "downloads" / relative
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            storage.retrying(lambda: self.fs.get_file(self._path(relative), str(path)))
        return path

    def forget_downloads(self) -> None:
        if self.is_remote:
            shutil.rmtree(Path(self._scratch.name) / "downloads", ignore_errors=True)

    # ---- Writing ----

    def write(self, relative: str, data: bytes) -> None:
        with self.create(relative) as file:
            file.write(data)

    @contextmanager
    def create(self, relative: str) -> Iterator[IO[bytes]]:
        """Yields a local file, which gets the name once it is whole."""
        if not self.is_remote:
            with storage.atomic_file(Path(self._path(relative))) as file:
                yield file
            return
        # Through a local file, because an upload can then be retried.
        with tempfile.NamedTemporaryFile(dir=self._scratch.name) as staged:
            yield staged
            staged.flush()
            storage.retrying(lambda: self.fs.put_file(staged.name, self._path(relative)))

    def move(self, source: str, target: str) -> None:
        """Moves a file. On disk it may also be a folder."""
        if self.is_remote:
            storage.retrying(lambda: self.fs.cp_file(self._path(source), self._path(target)))
            self.remove(source)
        else:
            self.local(target).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.local(source), self.local(target))

    def remove(self, relative: str) -> None:
        """Removes a file, or a folder with all that is in it."""
        path = self._path(relative)
        with suppress(FileNotFoundError):
            if self.is_remote:
                # One by one, since `rm` would read a name such as run[1] as a pattern, which other runs match.
                found = [path] if self.is_file(relative) else storage.retrying(lambda: self.fs.find(path))
                for file in found:
                    if f"{file}/".startswith(f"{path}/"):
                        storage.retrying(partial(self.fs.rm_file, file))
            elif os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def remove_if_empty(self, relative: str) -> None:
        if not self.is_remote:
            with suppress(OSError):
                os.rmdir(self._path(relative))

    def remove_unfinished(self, relative: str, of: str | None = None) -> None:
        """Clears what a killed process left half written in that folder: all of it, or what was to be named `of`."""
        for name in self.names(relative):
            if storage.is_temporary(name, of):
                self.remove(join(relative, name))
