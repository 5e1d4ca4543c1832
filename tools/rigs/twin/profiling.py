"""A profiler that is asked for CUDA's activity records the CPU's, where the twin does its work."""

from collections.abc import Iterable
from typing import Any

from torch.profiler import ProfilerActivity, profile


def install() -> None:
    initialize = profile.__init__

    def on_the_cpu(self: profile, *, activities: Iterable[ProfilerActivity] | None = None, **options: Any) -> None:
        initialize(self, activities=[ProfilerActivity.CPU], **options)

    profile.__init__ = on_the_cpu
