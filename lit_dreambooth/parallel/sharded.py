"""What FSDP and DeepSpeed have in common."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch.profiler import ProfilerActivity, profile

from lit_dreambooth.parallel.clock import Seconds
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.process import gpu

_PROFILED_STEPS = 2


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Returns the length of the union of (start, end) spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


class Sharded(Parallel):
    """A sharded strategy exchanges all through a micro-batch, so the profiler times that, on the first steps."""

    shards_optimizer: ClassVar[bool] = True
    equal_passes = True

    _profiled_steps = 0
    _profiler: profile | None = None
    _measured = 0.0

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._profiled_steps < _PROFILED_STEPS and not torch.autograd._profiler_enabled():
            self._profiled_steps += 1
            on_gpu = gpu.is_gpu(self.root_device)
            self._profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
            self._profiler.start()

    def exchange_seconds(self) -> Seconds:
        if self._profiler is not None:
            self._profiler.stop()
            events = self._profiler.profiler.kineto_results.events()  # type: ignore[union-attr]
            exchanges = (event for event in events if event.name().startswith(("gloo:", "nccl")))
            self._measured = covered((event.start_ns(), event.end_ns()) for event in exchanges) / 1e9
            self._profiler = None
        measured = self._measured
        return lambda: measured
