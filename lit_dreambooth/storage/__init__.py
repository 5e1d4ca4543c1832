"""Locations: a local path, or an s3://, gs:// or http(s):// URL."""

import errno
import os
import random
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from lit_dreambooth.errors import UserError
from lit_dreambooth.storage.shipped import resolve

T = TypeVar("T")

RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0)
TEMPORARY_SUFFIX = ".partial"

_NAME_CHARACTERS = 40
"""A temporary name keeps this much of the final one, so that it is never too long for the file system."""
_S3_CONNECTIONS = 32
_TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{1,15}://")
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")
# Client libraries also quote a request's path and query with no scheme or host before them.
_QUERY = re.compile(r"(://[^\s?'\"]*)\?[^\s'\"]*[^\s'\".,:;)]|(/[^\s?'\"]*)\?[^\s'\"=]+=[^\s'\"]*")
_TRANSIENT_ERRNOS = {errno.EBUSY, errno.ETIMEDOUT, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE}
# By name, so that no client library has to be imported to judge its errors.
_TRANSIENT_CLASSES = {
    "ChunkedEncodingError",
    "ClientConnectionError",
    "ClientPayloadError",
    "ConnectionError",
    "FSTimeoutError",
    "HTTPClientError",
    "IncompleteRead",
    "IncompleteReadError",
    "ProtocolError",
    "Timeout",
    "TimeoutError",
}


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def redact(text: str) -> str:
    """Returns `text` without the credentials and query strings of its URLs."""
    return _QUERY.sub(lambda found: found[1] or found[2], _CREDENTIALS.sub("", text))


def filesystem(location: str) -> tuple[Any, str]:
    """Returns an fsspec file system that caches no listings, and the location's path in it."""
    import fsspec

    location = resolve(location)
    if not is_url(location):
        return fsspec.filesystem("file", auto_mkdir=True), os.path.abspath(location)
    scheme, path = location.split("://", 1)
    if is_http(location):
        return fsspec.filesystem("http"), location
    if scheme == "file":
        return filesystem(path)
    if scheme not in ("s3", "gs", "gcs"):
        raise UserError(f"{redact(location)}: cannot use {scheme}://. Give a path, or an s3://, gs:// or https:// URL.")
    try:
        store = _s3() if scheme == "s3" else _gcs()
    except ImportError:
        extra = "s3" if scheme == "s3" else "gcs"
        raise UserError(f"{scheme}:// needs the {extra} extra: pip install '.[{extra}]' in the checkout") from None
    return store, path.rstrip("/")


def _s3() -> Any:
    import s3fs

    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint:
        # A machine's own role is for AWS, and asking for it elsewhere only waits for a time-out.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    return s3fs.S3FileSystem(
        endpoint_url=endpoint, use_listings_cache=False, config_kwargs={"max_pool_connections": _S3_CONNECTIONS}
    )


def _gcs() -> Any:
    emulator = os.environ.get("STORAGE_EMULATOR_HOST")
    if emulator:
        # Otherwise gcsfs asks Google's control API for each bucket's type, whatever the endpoint.
        os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    from gcsfs.core import GCSFileSystem

    if not emulator:
        return GCSFileSystem(use_listings_cache=False)
    endpoint = emulator if is_url(emulator) else f"http://{emulator}"
    return GCSFileSystem(token="anon", project="emulator", endpoint_url=endpoint, use_listings_cache=False)


def _status(error: BaseException) -> object:
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(response, "status_code", None) or getattr(error, "status", None) or getattr(error, "code", None)


def is_transient(error: BaseException | None) -> bool:
    """Says whether the same request may succeed in a moment. Clients wrap their errors, so causes count too."""
    while error is not None:
        status = _status(error)
        if isinstance(status, int) and 400 <= status < 600:
            return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in _TRANSIENT_CLIENT_STATUSES
        classes = {kind.__name__ for kind in type(error).__mro__}
        if "SSLError" in classes and "CERTIFICATE" in str(error):
            return False
        if classes & _TRANSIENT_CLASSES or getattr(error, "errno", None) in _TRANSIENT_ERRNOS:
            return True
        error = error.__cause__
    return False


def retrying(fn: Callable[[], T]) -> T:
    """Calls `fn`, and tries again for about half a minute after a dropped connection or a server's error."""
    for pause in RETRY_PAUSES:
        try:
            return fn()
        except Exception as error:
            if not is_transient(error):
                raise
        # Ranks that failed together must not come back together.
        time.sleep(pause * random.SystemRandom().uniform(0.5, 1.5))
    return fn()


def temporary_name(name: str) -> str:
    """Gives a name for what is to be called `name` once it is whole."""
    return f".{name[:_NAME_CHARACTERS]}.{secrets.token_hex(6)}{TEMPORARY_SUFFIX}"


def is_temporary(name: str, of: str | None = None) -> bool:
    """Says whether `temporary_name` gave that name: for `of`, or for anything."""
    stem = "[^/]+" if of is None else re.escape(of[:_NAME_CHARACTERS])
    return re.fullmatch(rf"\.{stem}\.[0-9a-f]{{12}}{re.escape(TEMPORARY_SUFFIX)}", name) is not None


@contextmanager
def atomic_file(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a local file that gets its name only once it is whole. `durable` makes that hold through a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(temporary_name(path.name))
    try:
        with temporary.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_atomic(location: str | Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part. An object store's upload is atomic by itself."""
    location = resolve(str(location))
    if is_url(location) and not location.startswith("file://"):
        fs, path = filesystem(location)
        retrying(lambda: fs.pipe_file(path, data))
    else:
        with atomic_file(Path(location.removeprefix("file://"))) as file:
            file.write(data)


def cache_root(override: str | None = None) -> Path:
    if override is None:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lit-dreambooth"
    if is_url(override):
        raise UserError(f"data.cache_dir is {redact(override)}, but the cache must be a folder on this machine.")
    return Path(resolve(override)).absolute()
