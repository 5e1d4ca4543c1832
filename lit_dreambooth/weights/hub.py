"""A repository on the model hub. A file counts as absent only when the hub has said so.

What was fetched once is used as it is, with no request: a node may have no internet, and a resume needs the same
weights.
"""

import errno
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from lit_dreambooth import storage
from lit_dreambooth.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
LISTING_VERSION = 1
SECONDS_BEFORE_RETRIES = (1, 4, 10)
SECONDS_FOR_AN_ANSWER = 20
SECONDS_FOR_AN_OPTIONAL_ANSWER = 3
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since huggingface_hub's HTTP library differs between its versions.
NO_CONNECTION = ("ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled")


class Unreachable(UserError):
    """A file is not in the cache, and there is no connection to the hub."""


def _status(error: BaseException | None) -> int | None:
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return int(response.status_code)
        error = error.__cause__
    return None


def _cause(error: BaseException) -> str:
    status = _status(error)
    return f"HTTP {status}" if status else type(error).__name__


def _is_disk_fault(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class Repository:
    def __init__(self, name: str, key: str) -> None:
        """`key` is the config key that named the repository."""
        self.name = name
        self.key = key
        self.is_cache_alone = False
        """Whether the hub gave no list of files, so that the cached files stand for all."""

    def find(self, relative: str) -> Path | None:
        """The file, which is downloaded if need be, or None if the repository has no such file."""
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, relative)
        if isinstance(cached, str):
            return Path(cached)
        is_known_absent = cached is not None
        if is_known_absent or relative not in self._files:
            return None
        return self._download(relative)

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"

    @property
    def _commit(self) -> str | None:
        """The commit of the cached files. Later files come from it too, even if the repository has moved on."""
        reference = self._cache / "refs/main"
        return reference.read_text().strip() if reference.is_file() else None

    def _listing(self, commit: str) -> Path:
        """It lies in the hub's cache, so that it is copied to other machines with the files."""
        return self._cache / ".lit-dreambooth" / f"{commit}.json"

    @cached_property
    def _files(self) -> frozenset[str]:
        commit = self._commit
        if commit is None:
            return self._with_retries("its list of files", lambda: self._list("main", SECONDS_FOR_AN_ANSWER))
        with suppress(OSError, ValueError, KeyError):
            return frozenset(json.loads(self._listing(commit).read_bytes())["files"])
        # Another program filled the cache. Its files must serve a node with no internet, so the hub is asked once.
        try:
            return self._list(commit, SECONDS_FOR_AN_OPTIONAL_ANSWER)
        except Exception as error:
            if _status(error) in TRANSIENT_STATUSES:
                return self._with_retries("its list of files", lambda: self._list(commit, SECONDS_FOR_AN_ANSWER))
            self.is_cache_alone = True
            return frozenset()

    def _list(self, revision: str, timeout: float) -> frozenset[str]:
        from huggingface_hub import HfApi

        facts = HfApi().model_info(self.name, revision=None if revision == "main" else revision, timeout=timeout)
        files = sorted(file.rfilename for file in facts.siblings or ())
        listing = json.dumps({"version": LISTING_VERSION, "files": files}).encode()
        with suppress(OSError, UserError):  # The cache may be read-only.
            storage.write_atomic(self._listing(facts.sha or revision), listing)
        return frozenset(files)

    def _download(self, relative: str) -> Path:
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

        def download() -> Path:
            # Asked first, since the download itself retries for 23 silent seconds, also where there is no network.
            url = hf_hub_url(self.name, relative, revision=self._commit)
            get_hf_file_metadata(url, timeout=max(SECONDS_FOR_AN_ANSWER, constants.HF_HUB_ETAG_TIMEOUT))
            return Path(hf_hub_download(self.name, relative, revision=self._commit))

        return self._with_retries(relative, download)

    def _with_retries(self, wanted: str, request: Callable[[], T]) -> T:
        waits = list(SECONDS_BEFORE_RETRIES)
        while True:
            try:
                return request()
            except Exception as error:
                if _is_disk_fault(error):
                    raise
                status = _status(error)
                is_final = type(error).__name__ in NO_CONNECTION or status not in (None, *TRANSIENT_STATUSES)
                if is_final or not waits:
                    raise self._explain(wanted, error) from error
                log.warning(f"{self.name}: the hub did not give {wanted} ({_cause(error)}). Trying again.")
            time.sleep(waits.pop(0))

    def _explain(self, wanted: str, error: Exception) -> UserError:
        from huggingface_hub.errors import GatedRepoError

        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, GatedRepoError):
            terms = f"https://huggingface.co/{self.name}"
            return UserError(f"{self.key}: {self.name} is gated. Accept its terms at {terms}, then {log_in}.")
        if type(error).__name__ in NO_CONNECTION:
            return Unreachable(
                f"{self.key}: {self.name} is no folder here, and the hub cannot be reached for {wanted} "
                f"({_cause(error)}). Check the name and the connection. For a node with no internet, first run "
                "`lit-dreambooth fetch` with the same config where there is."
            )
        if _status(error) in (None, *TRANSIENT_STATUSES):
            return UserError(
                f"{self.key}: the hub did not give {wanted} of {self.name} ({_cause(error)}). "
                "Run the same command again later; the files that did arrive are kept."
            )
        return UserError(
            f"{self.key}: {self.name} is no folder here, and the hub refused {wanted} ({_cause(error)}). "
            f"Check the name; for a private or gated model, {log_in}."
        )
