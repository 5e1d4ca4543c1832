"""A run's folder, on disk or in a bucket. Each file appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.lease import FileLock, Lease

CONFIG = "config.yaml"
METRICS = "metrics.csv"
REPORT = "report.json"
MODEL = "model"
EMA_MODEL = "model-ema"
SAMPLES = "samples"
CHECKPOINTS = "checkpoints"
LORAS = "loras"
VALIDATION = "validation.json"
REPORT_PAGE = "report.html"
CARD = "README.md"


class Run:
    def __init__(self, location: str, key: str = "output_dir") -> None:
        """`key` is the setting that names it."""
        self.key, self.name = key, storage.redact(location).rstrip("/")
        if storage.is_http(location):
            raise UserError(f"{key}: {self.name} cannot be written to. Give a path, or an s3:// or gs:// URL.")
        self.fs: Any
        self.fs, self.root = storage.filesystem(location)
        self.is_remote = storage.is_url(location) and not location.startswith("file://")
        self._lock: FileLock | Lease | None = None

    def _path(self, relative: str) -> str:
        return f"{self.root}/{relative.lstrip('/')}".rstrip("/")

    def check_writable(self) -> None:
        """Leaves nothing behind."""
        try:
            if self.is_remote:
                self.write(".write-test", b"")
                self.remove(".write-test")
            else:
                nearest = next(path for path in (Path(self.root), *Path(self.root).parents) if path.exists())
                tempfile.TemporaryFile(dir=nearest).close()
        except Exception as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(
                f"{self.key}: cannot write to {self.name} ({reason}). Choose a folder that you may write to."
            ) from error

    def lock(self) -> None:
        """Keeps other jobs out while this process lives, and clears what a killed one left half written."""
        self._lock = Lease(self) if self.is_remote else FileLock(Path(self.root), self.name)
        for folder in () if self.is_remote else ("", SAMPLES):
            for partial in self.local(folder).glob(f".*{storage.TEMPORARY_SUFFIX}"):
                partial.unlink(missing_ok=True)

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()
        self._lock = None

    def exists(self, relative: str) -> bool:
        return bool(storage.retrying(lambda: self.fs.exists(self._path(relative))))

    def names(self, relative: str = "") -> list[str]:
        try:
            paths = storage.retrying(lambda: self.fs.ls(self._path(relative), detail=False))
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    def read(self, relative: str) -> bytes | None:
        try:
            return bytes(storage.retrying(lambda: self.fs.cat_file(self._path(relative))))
        except FileNotFoundError:
            return None

    def write(self, relative: str, data: bytes) -> None:
        with self.create(relative) as file:
            file.write(data)

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="lit-dreambooth-")

    @contextmanager
    def create(self, relative: str) -> Iterator[IO[bytes]]:
        if not self.is_remote:
            with storage.atomic_file(Path(self._path(relative))) as file:
                yield file
            return
        # Through a local file, because an upload can then be retried.
        with tempfile.NamedTemporaryFile(dir=self._scratch.name) as staged:
            yield staged
            staged.flush()
            storage.retrying(lambda: self.fs.put_file(staged.name, self._path(relative)))

    def local(self, relative: str) -> Path:
        """The file on this machine. A bucket's is downloaded once, and kept until `forget_downloads`."""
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

    def remove(self, relative: str) -> None:
        with suppress(FileNotFoundError):
            storage.retrying(lambda: self.fs.rm(self._path(relative), recursive=True))

    @contextmanager
    def replace_folder(self, relative: str) -> Iterator[str]:
        """Yields a folder to fill. The old one stays until the new one is whole."""
        new, old = f"{relative}.new", f"{relative}.old"
        self.remove(new)
        yield new
        if self.is_remote:
            for path in storage.retrying(lambda: self.fs.find(self._path(new))):
                final = self._path(relative) + path.removeprefix(self._path(new))
                storage.retrying(lambda: self.fs.cp_file(path, final))  # noqa: B023
            self.remove(new)
            return
        if self.exists(relative):
            self.remove(old)
            self.local(relative).rename(self.local(old))
        self.local(new).rename(self.local(relative))
        self.remove(old)
