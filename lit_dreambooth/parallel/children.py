"""Ties the lives of the ranks that rank 0 starts on its own machine to its own."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger(__name__)

PARENT = "LIT_DREAMBOOTH_PARENT"
FOLLOWER = "follow-parent"
AGREED_STATUSES = (0, 2, 75)
"""All ranks reach these together, so rank 0 needs no help to end."""
_POLL_SECONDS = 0.2
_REPORT_SECONDS = 3
_children: list[subprocess.Popen] = []


def follow_parent() -> None:
    """Makes a rank that rank 0 started end when rank 0 has."""
    parent = os.environ.get(PARENT)
    if parent is None or os.environ.get("LOCAL_RANK", "0") == "0":
        os.environ.pop(PARENT, None)
        return

    if any(thread.name == FOLLOWER for thread in threading.enumerate()):
        return

    def follow() -> None:
        while os.getppid() == int(parent):
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=follow, name=FOLLOWER, daemon=True).start()


@contextmanager
def starting() -> Iterator[None]:
    """Marks the processes that start meanwhile as this one's ranks. A job that a script starts later is none."""
    os.environ[PARENT] = str(os.getpid())
    try:
        yield
    finally:
        del os.environ[PARENT]


def watch(children: list[subprocess.Popen]) -> None:
    _children.extend(children)

    def observe() -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for rank, child in enumerate(children, start=1):
                status = child.poll()
                if status is not None and status not in AGREED_STATUSES:
                    cause = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                    log.error(f"Rank {rank} of this node {cause}. The same command continues the run.")
                    time.sleep(_REPORT_SECONDS)  # Rank 0 may be about to report the same failure, with its cause.
                    end(grace=0)
                    os._exit(1)

    threading.Thread(target=observe, daemon=True).start()


def end(grace: float) -> None:
    """Gives each child `grace` seconds to end, and then kills it."""
    for child in _children:
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
        child.kill()


def end_all() -> None:
    """Ends the job's other processes on this machine, even frozen ones. Rank 0's children follow it."""
    end(grace=0)
    if os.environ.get(PARENT) == str(os.getppid()):
        os.kill(os.getppid(), signal.SIGKILL)
