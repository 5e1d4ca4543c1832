"""Signals only set a flag; the run looks at it where stopping loses nothing."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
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


@contextmanager
def caught() -> Iterator[None]:
    """Catches the signals meanwhile, unless they are caught already. Only the main thread can."""
    global _received
    if signal.getsignal(signal.SIGTERM) is _note or threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {number: signal.getsignal(number) for number in STOPPING}
    install()
    try:
        yield
    finally:
        _received = 0
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def received() -> int:
    """Returns the first stopping signal that this process got, or 0."""
    return _received
