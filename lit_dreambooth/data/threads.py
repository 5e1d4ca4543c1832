"""A thread pool that never delays an exit: the standard one joins its threads, even in a stalled download."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from itertools import islice
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")

REQUESTS_AT_ONCE = 16
_POLL_SECONDS = 0.5
_CLOSING_SECONDS = 2


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """A pool starts its threads as jobs arrive."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._jobs = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, fn: Callable[..., R], *arguments: Any) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            if self._closed:
                raise RuntimeError("the pool is closed")
            self._jobs.put((future, fn, arguments))
            if len(self._threads) < self.size:
                self._threads.append(threading.Thread(target=self._work, name="lit-dreambooth-data", daemon=True))
                self._threads[-1].start()
        return future

    def _work(self) -> None:
        while job := self._jobs.get():
            future, fn, arguments = job
            try:
                if self._closed:
                    raise RuntimeError("the pool is closed")
                future.set_result(fn(*arguments))
            except BaseException as error:
                future.set_exception(error)
            del job, future, fn, arguments  # An idle thread must not keep the last job's memory.

    def _futures(self, fn: Callable[[T], R], jobs: Iterable[T]) -> Iterator[Future[R]]:
        started = (self.submit(fn, job) for job in jobs)
        ahead = deque(islice(started, 2 * self.size))
        while ahead:
            yield ahead.popleft()
            ahead.extend(islice(started, 1))

    def map(self, fn: Callable[[T], R], jobs: Iterable[T]) -> Iterator[R]:
        """Yields the results in order, and holds a bounded number of them."""
        return (future.result() for future in self._futures(fn, jobs))

    def poll(self, fn: Callable[[T], R], jobs: Iterable[T]) -> Iterator[R | None]:
        """Works as `map` does, but yields None while a job takes long, so that the caller can attend to signals."""
        for future in self._futures(fn, jobs):
            while not wait([future], timeout=_POLL_SECONDS).done:
                yield None
            yield future.result()

    def close(self) -> None:
        """Drops the jobs not yet begun, and gives those under way a moment to end."""
        with self._lock:
            self._closed = True
            threads = self._threads
            self._threads = []
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _CLOSING_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
