"""Streams and events on the twin. Kernels run at once, so a race cannot spoil a value, and is an error instead.

Each stream knows how many kernels of every other stream it has waited for. Memory is watched from the time when a side
stream first copies into it from the host. A kernel may then read it only after its last write, and write it only after
all its reads.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from twin import graphs, ledger

Progress = Counter["Stream"]
"""So many kernels of each stream are known to have ended."""
_launched: Progress = Counter()
_finished: Progress = Counter()
"""The host has waited for these, so every stream comes after them."""
_thread = threading.local()
_is_watching = False


def _finish(kernels: Progress) -> None:
    global _finished
    _finished |= kernels


class Event:
    def __init__(self, **_: Any) -> None:
        self.progress: Progress = Counter()
        self._seconds = 0.0
        self._step: int | None = None

    def record(self, stream: "Stream | None" = None) -> None:
        self.progress = (stream or current()).progress()
        self._seconds = time.perf_counter()
        self._step = ledger.current.step

    def synchronize(self) -> None:
        # Waiting for an earlier step is harmless: the device still has this step's work in its queue.
        if self._step == ledger.current.step:
            ledger.count_wait()
        _finish(self.progress)

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or current()).wait_event(self)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        return 1000 * (end._seconds - self._seconds)


class Stream:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._waited_for: Progress = Counter()

    @property
    def device(self) -> torch.device:
        return torch.device("twin", torch.twin.current_device())

    def progress(self) -> Progress:
        return self._waited_for | Counter({self: _launched[self]})

    def comes_after(self, kernels: Progress) -> bool:
        others = ((stream, count) for stream, count in kernels.items() if stream is not self)
        return all(count <= max(self._waited_for[stream], _finished[stream]) for stream, count in others)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Event) -> None:
        self._waited_for |= event.progress

    def wait_stream(self, stream: "Stream") -> None:
        self._waited_for |= stream.progress()

    def synchronize(self) -> None:
        ledger.count_wait()
        _finish(self.progress())


DEFAULT = Stream()


def current() -> Stream:
    return getattr(_thread, "stream", DEFAULT)


@contextmanager
def using(stream: Stream | None) -> Iterator[None]:
    before = current()
    _thread.stream = stream or before
    try:
        yield
    finally:
        _thread.stream = before


def finish_all() -> None:
    _finish(_launched)


@dataclass
class _Uses:
    """The last kernels of each stream that touched a storage."""

    writes: Progress = field(default_factory=Counter)
    reads: Progress = field(default_factory=Counter)


def _watch(target: Tensor) -> None:
    global _is_watching
    _is_watching = True
    storage = target.untyped_storage()
    if not hasattr(storage, "uses_for_twin"):
        storage.uses_for_twin = _Uses()


def _check(operator: OpOverload, args: tuple, kwargs: dict[str, Any]) -> None:
    stream = current()
    _launched[stream] += 1
    if stream is not DEFAULT and operator is torch.ops.aten.copy_.default and args[1].is_cpu:
        _watch(args[0])
    if not _is_watching:
        return
    for tensor in graphs.tensors_in([*args, *kwargs.values()]):
        uses = getattr(tensor.untyped_storage(), "uses_for_twin", None)
        if uses is None:
            continue
        if not stream.comes_after(uses.writes):
            raise RuntimeError(f"{operator} uses memory that another stream writes, and has not waited for it")
        if not any(tensor is written for written in graphs.written_by(operator, args, kwargs)):
            uses.reads[stream] = _launched[stream]
        elif stream.comes_after(uses.reads):
            uses.writes[stream] = _launched[stream]
        else:
            raise RuntimeError(f"{operator} overwrites memory that another stream reads, and has not waited for it")


def install() -> None:
    ledger.listeners.append(_check)
    torch.Tensor.record_stream = lambda tensor, stream: None  # The twin has no allocator to tell.
