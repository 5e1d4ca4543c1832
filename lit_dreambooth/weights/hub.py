"""A repository on the model hub. A file counts as absent only when the hub has said so.

What was fetched once is used as it is, with no request: a node may have no internet, and a resume needs the same
weights. huggingface_hub keeps the list of files in its cache, and retries.
"""

import errno
import glob
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lit_dreambooth.errors import UserError

SECONDS_FOR_AN_ANSWER = 20
SECONDS_FOR_AN_OPTIONAL_ANSWER = 3
DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since huggingface_hub's HTTP library differs between its versions.
NO_CONNECTION = ("ConnectError", "ConnectTimeout", "ProxyError", "OfflineModeIsEnabled")


class Unreachable(UserError):
    """A file is not in the cache, and there is no connection to the hub."""


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


class Repository:
    def __init__(self, name: str, key: str) -> None:
        """`key` is the config key that named the repository."""
        self.name = name
        self.key = key
        self.is_cache_alone = False
        """Whether the hub gave no list of files, so that the cached files stand for all."""
        self._has_answered = False

    def find(self, relative: str) -> Path | None:
        """The file, which is downloaded if need be, or None if the repository has no such file."""
        from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.errors import RemoteEntryNotFoundError

        cached = try_to_load_from_cache(self.name, relative)
        if isinstance(cached, str):
            return Path(cached)
        is_known_absent = cached is not None
        if is_known_absent or self.is_cache_alone:
            return None

        # Later files come from the cached files' commit, even if the repository has moved on.
        cache = Path(constants.HF_HUB_CACHE) / f"models--{self.name.replace('/', '--')}"
        reference = cache / "refs/main"
        commit = reference.read_text().strip() if reference.is_file() else None
        files = self._cached_list(cache, commit) if commit else None
        if files is not None and relative not in files:
            return None

        try:
            if not self._has_answered:
                self._connect(commit, relative, has_list=files is not None)
            return None if self.is_cache_alone else Path(hf_hub_download(self.name, relative, revision=commit))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:
            if isinstance(error, OSError) and error.errno in DISK_FAULTS:
                raise
            raise self._explain(relative, error) from error

    def _cached_list(self, cache: Path, commit: str) -> list[str] | None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        with suppress(CachedRepoTreeNotFoundError):
            return [file.path for file in get_cached_repo_tree(self.name, revision=commit)]
        with suppress(OSError, ValueError, KeyError):  # Release 0.2 kept the list here.
            return list(json.loads((cache / ".lit-dreambooth" / f"{commit}.json").read_bytes())["files"])
        return None

    def _connect(self, commit: str | None, relative: str, has_list: bool) -> None:
        """Makes sure that the hub answers, and has the list of files put into the cache."""
        from huggingface_hub import constants, snapshot_download
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        # If another program filled the cache, its files must serve a node with no internet.
        is_optional = commit is not None and not has_list
        try:
            # With no network, huggingface_hub's own calls would retry for 23 silent seconds, or wait without end.
            answer = http_backoff(
                "GET",
                f"{constants.ENDPOINT}/api/models/{self.name}/revision/{commit or 'main'}",
                headers=build_hf_headers(),
                timeout=SECONDS_FOR_AN_OPTIONAL_ANSWER if is_optional else SECONDS_FOR_AN_ANSWER,
                retry_on_exceptions=(),
            )
            hf_raise_for_status(answer)
        except Exception as error:
            if not is_optional or _status(error) in TRANSIENT_STATUSES:
                raise
            self.is_cache_alone = True
            return
        if not has_list:  # No other call of huggingface_hub stores the list.
            bar: Any = partial(tqdm, disable=None, leave=False)  # Its own bar would also write into a log file.
            snapshot_download(
                self.name, revision=answer.json()["sha"], allow_patterns=glob.escape(relative), tqdm_class=bar
            )
        self._has_answered = True

    def _explain(self, wanted: str, error: BaseException) -> UserError:
        from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

        if isinstance(error, LocalEntryNotFoundError):
            error = error.__cause__ or error
        status = _status(error)
        cause = f"HTTP {status}" if status else type(error).__name__
        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, GatedRepoError):
            terms = f"https://huggingface.co/{self.name}"
            return UserError(f"{self.key}: {self.name} is gated. Accept its terms at {terms}, then {log_in}.")
        if cause in NO_CONNECTION:
            return Unreachable(
                f"{self.key}: {self.name} is no folder here, and the hub cannot be reached for {wanted} ({cause}). "
                "Check the name and the connection. For a node with no internet, first run `lit-dreambooth fetch` "
                "with the same config where there is."
            )
        if status in (None, *TRANSIENT_STATUSES):
            return UserError(
                f"{self.key}: the hub did not give {wanted} of {self.name} ({cause}). "
                "Run the same command again later; the files that did arrive are kept."
            )
        return UserError(
            f"{self.key}: {self.name} is no folder here, and the hub refused {wanted} ({cause}). "
            f"Check the name; for a private or gated model, {log_in}."
        )
