"""Keeps the tests from taking a machine down: each worker's memory is capped, and what a test leaves running is ended.

A worker knows its processes by a variable in their environment, which orphans and daemons keep.
"""

import os
import resource
import sys
import threading
from contextlib import contextmanager, suppress
from multiprocessing import forkserver, resource_tracker

import psutil

OWNERS = "TESTS_OWNED_BY"
SHARE_OF_RAM = 0.4
"""There are two workers."""
SECONDS_BETWEEN_LOOKS = 0.5
READS = 20
SECONDS_BETWEEN_READS = 0.01
_BEFORE_US = set(psutil.pids())


def claim_descendants():
    os.environ[OWNERS] = f"{os.environ.get(OWNERS, '')} {os.getpid()}"


def _environment(process):
    """It reads as empty while a process starts another program."""
    for _ in range(READS):
        if (found := process.environ()) or process.status() == psutil.STATUS_ZOMBIE:
            break
        threading.Event().wait(SECONDS_BETWEEN_READS)
    return found


def owned(earlier=()):
    """Gives the live processes that this one has started, directly or not. Those with the earlier ids are left out."""
    helpers = (os.getpid(), forkserver._forkserver._forkserver_pid, resource_tracker._resource_tracker._pid)
    found = set()
    for pid in set(psutil.pids()).difference(earlier, helpers, _BEFORE_US):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if str(os.getpid()) in _environment(process).get(OWNERS, "").split():
                found.add(process)
    return found


def end(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def ending_what_is_left():
    before = psutil.pids()
    try:
        yield
    finally:
        end(owned(before))


def _resident_bytes(processes, field):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += getattr(process.memory_info() if field == "rss" else process.memory_full_info(), field)
    return total


def end_descendants_beyond(limit):
    """Forks share most of their pages, so the quick count only says when to make the exact one."""
    worker = psutil.Process()
    descendants = worker.children(recursive=True)
    if all(_resident_bytes([worker, *descendants], field) > limit for field in ("rss", "pss")):
        print(f"This worker's processes took over {limit / 2**30:.1f} GB, so they are ended.", file=sys.stderr)
        end(owned())


def cap_memory(limit=None):
    """No process can allocate more than the limit, and the worker's are ended once they take that much together."""
    limit = limit or int(SHARE_OF_RAM * psutil.virtual_memory().total)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))

    def watch():
        while not threading.Event().wait(SECONDS_BETWEEN_LOOKS):  # Some tests count the calls of time.sleep.
            end_descendants_beyond(limit)

    threading.Thread(target=watch, daemon=True).start()
