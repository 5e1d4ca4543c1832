"""Keeps a second job out of a run's folder, and lets one in once the first is dead."""

import fcntl
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

from lit_dreambooth.errors import UserError
from lit_dreambooth.run.folder import Folder

log = logging.getLogger(__name__)

LOCK = ".lock"
RENEW_SECONDS = 5.0
MISSED_RENEWALS = 3
_LOOKS_PER_RENEWAL = 5


def _holder() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _taken(name: str, holder: str) -> UserError:
    return UserError(f"Another job ({holder}) is training in {name}. Stop it, or choose another --output_dir.")


class FileLock:
    """The kernel frees a dead process's lock."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / LOCK).open("a+")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise _taken(name, (folder / LOCK).read_text().partition("\n")[0]) from None
        except OSError as error:
            log.warning(f"{name} cannot be locked ({error.strerror}). Start no second job in it.")
        self._file.truncate(0)
        os.write(self._file.fileno(), f"{_holder()}\nlit-dreambooth\n".encode())

    def check(self) -> None:
        pass

    def release(self) -> None:
        self._file.close()


class Lease:
    """A bucket has no locks. The holder keeps rewriting an object, and one that stays the same is a dead job's."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._mine = f"{_holder()}\n{secrets.token_hex(8)}\n".encode()
        self._wait_until_free()
        folder.write(LOCK, self._mine)
        time.sleep(RENEW_SECONDS / _LOOKS_PER_RENEWAL)  # Of two that start together, the later writer stays.
        self.check()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def _wait_until_free(self) -> None:
        """Returns once the last holder has left or has missed its renewals, and raises if it is alive."""
        first = self.folder.read(LOCK)
        if not first:
            return
        log.info(f"Checking whether the job that last held {self.folder.name} is alive.")
        deadline = time.monotonic() + MISSED_RENEWALS * RENEW_SECONDS
        while time.monotonic() < deadline:
            content = self.folder.read(LOCK)
            if not content:
                return
            if content != first:
                raise self._refusal(content)
            time.sleep(RENEW_SECONDS / _LOOKS_PER_RENEWAL)

    def _refusal(self, content: bytes) -> UserError:
        return _taken(self.folder.name, content.decode(errors="replace").partition("\n")[0])

    def check(self) -> None:
        """A job that was cut off for a while may have lost its lease, and must then write no more."""
        content = self.folder.read(LOCK)
        if content and not content.startswith(self._mine):
            raise self._refusal(content)

    def renew(self) -> None:
        self.check()
        self.folder.write(LOCK, self._mine + str(time.time()).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(Exception):  # The next save meets the same fault, and reports it.
                self.renew()

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(UserError, OSError):
            self.check()
            self.folder.remove(LOCK)
