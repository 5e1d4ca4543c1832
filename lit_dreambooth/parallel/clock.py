"""Timing that does not wait for the device: on a GPU, marks are events that are read some steps later."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lit_dreambooth.system import gpu

Seconds = Callable[[], float]


def mark(device: torch.device) -> Any:
    if not gpu.is_gpu(device):
        return time.perf_counter()
    event = gpu.backend().Event(enable_timing=True)
    event.record(gpu.backend().current_stream(device))
    return event


def between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000  # Events give milliseconds.


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._spans: list[tuple[Any, Any]] = []
        self._started: Any = None

    def start(self) -> None:
        self._started = mark(self.device)

    def stop(self) -> None:
        if self._started is not None:
            self._spans.append((self._started, mark(self.device)))
        self._started = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    def take(self) -> Seconds:
        """Returns a function that gives the time measured since the last call. Calling it waits for the device."""
        spans = self._spans
        self._spans = []
        return lambda: sum(between(*span) for span in spans)


def timed(work: Callable[[], object], device: torch.device) -> float:
    """Returns the seconds that the work takes, and waits for the device."""
    start = mark(device)
    work()
    return between(start, mark(device))
