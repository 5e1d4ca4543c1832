"""The warnings that the user has been given, kept for the run's reports."""

import logging
import re
from collections.abc import Iterable

from lit_dreambooth.storage import redact
from lit_dreambooth.storage.secrecy import HUB_TOKEN

MOST = 200
_FOLDERS = re.compile(r"(?<![\w.:/~*<-])(?:~|\.\.?)?(?:/[^\s/'\"`]+)+/(?=[^\s/])")


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and len(self.messages) < MOST:
            self.messages[record.getMessage()] = None


KEEPER = _Keeper()


def forget() -> None:
    KEEPER.messages.clear()


def warnings(paths: Iterable[str] = ()) -> list[str]:
    """Gives them with no secret, and with each path cut to its last name, since a report may be passed on.

    `paths` are those that are known, which may hold spaces.
    """
    known = sorted((path.rstrip("/") for path in paths if "/" in path.rstrip("/")), key=len, reverse=True)

    def shown(message: str) -> str:
        message = HUB_TOKEN.sub("...", redact(message))
        for path in known:
            message = message.replace(path, path.rpartition("/")[2])
        return _FOLDERS.sub("", message)

    return list(dict.fromkeys(map(shown, KEEPER.messages)))
