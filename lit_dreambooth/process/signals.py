"""Signals only set a flag; the run looks at it where stopping loses nothing."""

import os
import signal
from types import FrameType

STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPTED_STATUS = 128 + signal.SIGINT
_received = 0


def _note(number: int, _frame: FrameType | None) -> None:
    global _received
    if number == signal.SIGINT and _received == signal.SIGINT:
        os._exit(_INTERRUPTED_STATUS)  # A second Ctrl-C does not wait. Every file is written whole or not at all.
    _received = _received or number


def install() -> None:
    global _received
    _received = 0
    for number in STOPPING:
        signal.signal(number, _note)


def received() -> int:
    """Returns the first stopping signal that this process got, or 0."""
    return _received
