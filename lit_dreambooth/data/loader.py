"""The endless stream of steps, read ahead in threads. Worker processes would get the job's signals too."""

import atexit
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Self

from lit_dreambooth.data.contract import Layout, MicroBatch, Step
from lit_dreambooth.data.steps import Item, Steps
from lit_dreambooth.data.survey import Truncation
from lit_dreambooth.data.threads import REQUESTS_AT_ONCE, Pool
from lit_dreambooth.system import gpu, pinning


class _LateStep(Step):
    """A step beyond the last, which a loop may fetch ahead. It is read only if someone looks inside."""

    def __init__(self, number: int, images: int, load: Callable[[], Step]) -> None:
        self.number = number
        self.images = images
        self._load = load

    @cached_property
    def micro_batches(self) -> list[MicroBatch]:  # type: ignore[override]
        return self._load().micro_batches


class Loader:
    def __init__(self, steps: Steps, layout: Layout, first_step: int, last_step: int, truncation: Truncation) -> None:
        self._steps = steps
        self._layout = layout
        self._truncation = truncation
        self._next = first_step
        self._last = last_step
        self._device = gpu.backend().current_device() if gpu.backend().is_initialized() else None
        self._images = steps.batch * len(steps.sets)
        # Enough steps that small ones keep many requests under way, and few enough that large ones fit in memory.
        self._depth = min(max(REQUESTS_AT_ONCE * layout.world_size // self._images, 2), 8)
        self._ahead: deque[Future[Step | list[list[Item]]]] = deque()
        self._builders = Pool(self._depth)
        self._readers = Pool(REQUESTS_AT_ONCE)
        self.waited_seconds = 0.0
        atexit.register(self.close)

    def _finish(self, number: int, passes: list[list[Item]]) -> Step:
        step = self._steps.assemble(number, passes)
        if self._device is None:
            return step
        # A new thread starts on device 0, and would open a context there.
        with gpu.backend().device(self._device):
            return step.change_tensors(pinning.copy_of)

    def _build(self, number: int) -> Step | list[list[Item]]:
        passes = self._steps.read(number, self._layout, self._readers.map)
        return self._finish(number, passes) if self._steps.is_encoded(passes) else passes

    def _read_ahead(self) -> None:
        for number in range(self._next + len(self._ahead), min(self._next + self._depth, self._last)):
            self._ahead.append(self._builders.submit(self._build, number))

    @property
    def next_number(self) -> int:
        return self._next

    def __iter__(self) -> Self:
        self._read_ahead()
        return self

    def __next__(self) -> Step:
        number = self._next
        if number >= self._last:
            self._next += 1
            return _LateStep(number, self._images, lambda: self._steps.load(number, self._layout))
        started = time.perf_counter()
        self._read_ahead()
        step = self._ahead[0].result()
        self.waited_seconds += time.perf_counter() - started
        if not isinstance(step, Step):
            self._steps.encode(step)
            step = self._finish(number, step)
        self._truncation.check(pair for one in step.micro_batches for pair in zip(one.keys, one.captions, strict=True))
        self._ahead.popleft()
        self._next += 1
        self._read_ahead()
        return step

    def close(self) -> None:
        atexit.unregister(self.close)
        self._readers.close()
        self._builders.close()
        self._ahead.clear()
