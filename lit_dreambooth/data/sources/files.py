"""Listing and reading files wherever they lie, with retries."""

import errno
import html
import io
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, BinaryIO, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from lit_dreambooth.data.limits import MAX_LISTING_BYTES, BadSample
from lit_dreambooth.errors import RunError, UserError
from lit_dreambooth.storage import filesystem, is_http, is_transient, is_url, redact, retrying, shipped

T = TypeVar("T")

BLOCK_BYTES = 8 * 2**20
TIMEOUT_SECONDS = (10, 60)
"""The first limits connecting, and the second each read."""
_PIECE_BYTES = 2**20
_PAST_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
_sessions = threading.local()


class Info(NamedTuple):
    size: int
    """The size is -1 when the server does not say."""
    stamp: str
    """The stamp changes when the content does. It is empty when the server gives nothing of the kind."""
    ranges: bool = True
    """This says whether parts of the file can be read."""


class Listing(NamedTuple):
    folders: list[str]
    files: dict[str, Info | None]
    """A file has None where the listing does not tell, and `stat` must."""
    special: Sequence[str] = ()
    """Pipes, sockets and devices are listed here, and must never be opened."""


def normalize(location: str) -> str:
    location = shipped.resolve(location.removeprefix("file://"))
    if not is_url(location):
        return os.path.abspath(location)
    return location if "?" in location else location.rstrip("/")


def join(folder: str, name: str) -> str:
    if not is_http(folder):
        return f"{folder.rstrip('/')}/{name}" if name else folder
    path, mark, query = folder.partition("?")
    return f"{path.rstrip('/')}/{quote(name)}{mark}{query}"


def split(location: str) -> tuple[str, str]:
    """Returns a location's folder and its name."""
    path, mark, query = location.partition("?") if is_http(location) else (location, "", "")
    folder, _, name = path.rstrip("/").rpartition("/")
    return (folder or "/") + mark + query, unquote(name) if is_http(location) else name


@contextmanager
def reaching(location: str) -> Iterator[None]:
    """Turns a client's error into FileNotFoundError, or into one that names the location and holds no secret."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"{redact(location)} does not exist") from None
    except (UserError, RunError, BadSample):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise
        cause = redact(f"Cannot reach {location} ({type(error).__name__}: {error}).")
        if is_transient(error):
            raise RunError(f"{cause} Check the address and the server, then run the same command again.") from None
        raise UserError(f"{cause} Check the address, and that your credentials allow it.") from None


def remotely(location: str, fn: Callable[[], T]) -> T:
    with reaching(location):
        return retrying(fn)


def _get(url: str, start: int | None = None, end: int = 0) -> Any:
    """Asks through `requests` itself, since fsspec hides whether the server honoured the range."""
    import requests

    if not hasattr(_sessions, "http"):
        _sessions.http = requests.Session()
    headers = {"Accept-Encoding": "identity"}
    if start is not None:
        headers["Range"] = f"bytes={start}-{end - 1}"
    response = _sessions.http.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
    if response.status_code >= HTTPStatus.BAD_REQUEST and response.status_code != _PAST_THE_END:
        response.close()
        if response.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
            raise FileNotFoundError
        response.raise_for_status()
    return response


def _http_info(url: str) -> Info:
    # A GET, since a signed URL is not valid for HEAD.
    with _get(url, 0, 1) as response:
        headers = response.headers
        stamp = headers.get("ETag") or headers.get("Last-Modified") or ""
        if response.status_code == _PAST_THE_END:
            return Info(0, stamp)
        total = headers.get("Content-Range", "").rpartition("/")[2]
        if response.status_code == HTTPStatus.PARTIAL_CONTENT and total.isdigit():
            _ = response.content  # Read to its end, the connection can be used again.
            return Info(int(total), stamp)
        return Info(int(headers.get("Content-Length", -1)), stamp, ranges=False)


def _object_info(details: dict[str, Any]) -> Info:
    stamps = (details.get(name) for name in ("ETag", "md5Hash", "generation", "updated", "LastModified"))
    return Info(int(details["size"]), str(next(filter(None, stamps), "")))


def stat(location: str) -> Info:
    if not is_url(location):
        status = os.stat(location)
        # Copying tools restore the modification time, but cannot restore the change time.
        return Info(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
    if is_http(location):
        return remotely(location, lambda: _http_info(location))
    fs, path = filesystem(location)
    return remotely(location, lambda: _object_info(fs.info(path)))


def _page(response: Any, url: str) -> str:
    page = bytearray()
    for piece in response.iter_content(_PIECE_BYTES):
        page += piece
        if len(page) > MAX_LISTING_BYTES:
            limit = MAX_LISTING_BYTES // 2**20
            raise UserError(f"The list of files at {redact(url)} is above the limit of {limit} MiB. Use `pack`.")
    return page.decode(response.encoding or "utf-8", errors="replace")


def _http_listing(url: str) -> Listing:
    with _get(join(url, "")) as response:
        page = _page(response, url) if "html" in response.headers.get("Content-Type", "") else ""
        here = urlsplit(response.url)
    listing = Listing([], {})
    for link in dict.fromkeys(re.findall(r"""href=["']([^"'#?]+)""", page, re.IGNORECASE)):
        target = urlsplit(urljoin(response.url, html.unescape(link)))
        folder, _, name = target.path.rstrip("/").rpartition("/")
        name = unquote(name)
        if (target.netloc, f"{folder}/") != (here.netloc, here.path) or "/" in name or not name.strip("."):
            continue
        if target.path.endswith("/"):
            listing.folders.append(name)
        else:
            listing.files[name] = None
    return listing


def list_folder(location: str) -> Listing:
    """Lists one level of a folder. Over HTTP, that is the links of the server's page for the folder."""
    if is_http(location):
        return remotely(location, lambda: _http_listing(location))
    listing = Listing([], {})
    if is_url(location):
        fs, path = filesystem(location)
        for details in remotely(location, lambda: fs.ls(path, detail=True)):
            name = details["name"].removeprefix(path).strip("/")
            if name and details["type"] == "directory":
                listing.folders.append(name)
            elif name:
                listing.files[name] = _object_info(details)
        return listing
    special = []
    try:
        with os.scandir(location) as entries:
            for entry in entries:
                if entry.is_symlink() and not os.path.exists(entry.path):
                    listing.files[entry.name] = None  # Whoever reads it names it.
                elif entry.is_dir():
                    listing.folders.append(entry.name)
                elif entry.is_file():
                    listing.files[entry.name] = None
                else:
                    special.append(entry.name)
    except PermissionError:
        raise UserError(f"No permission to read the folder {location}. Allow it, or move it out of the data.") from None
    return listing._replace(special=special)


def _any_size(size: int) -> None:
    """Refuses nothing."""


def read(location: str, check_size: Callable[[int], None] = _any_size) -> bytes:
    """`check_size` may refuse the file by its size in bytes, before that much is read."""
    if not is_url(location):
        with open(location, "rb") as file:
            check_size(os.fstat(file.fileno()).st_size)
            return file.read()
    whole = io.BytesIO()
    download(location, whole, check_size)
    return whole.getvalue()


def read_range(location: str, start: int, length: int) -> bytes:
    """Reads `length` bytes from `start`. It returns fewer only where the file ends."""
    if not is_url(location):
        with open(location, "rb") as file:
            file.seek(start)
            return file.read(length)

    def fetch() -> bytes:
        if not is_http(location):
            fs, path = filesystem(location)
            return fs.cat_file(path, start=start, end=start + length)
        with _get(location, start, start + length) as response:
            if response.status_code == HTTPStatus.OK:
                raise ConnectionError("the server no longer honours range requests")
            return b"" if response.status_code == _PAST_THE_END else response.content

    return remotely(location, fetch)


def download(location: str, target: BinaryIO, check_size: Callable[[int], None] = _any_size) -> None:
    def keep(pieces: Iterable[bytes], declared_size: int) -> None:
        check_size(declared_size)
        for piece in pieces:
            check_size(target.tell() + len(piece))  # A server need not declare the size.
            target.write(piece)

    def fetch() -> None:
        target.seek(0)
        target.truncate()
        if is_http(location):
            with _get(location) as response:
                keep(response.iter_content(_PIECE_BYTES), int(response.headers.get("Content-Length", 0)))
        else:
            fs, path = filesystem(location)
            with fs.open(path, "rb", block_size=BLOCK_BYTES, cache_type="none") as source:
                keep(iter(lambda: source.read(BLOCK_BYTES), b""), source.size)

    remotely(location, fetch)


class _Ranges(io.RawIOBase):
    def __init__(self, location: str, size: int) -> None:
        self._location = location
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = read_range(self._location, self._position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_file(location: str, size: int) -> BinaryIO:
    """A remote file is read in blocks, so that a dropped connection costs one block."""
    return io.BufferedReader(_Ranges(location, size), BLOCK_BYTES) if is_url(location) else open(location, "rb")
