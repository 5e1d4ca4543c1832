"""How ranks agree on things. It goes over a CPU group of its own, so it never waits for a device."""

import signal
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from lit_dreambooth.errors import RunError, Stopped, UserError, first_line
from lit_dreambooth.system import signals

T = TypeVar("T")


class Ranks:
    def __init__(self, timeout: timedelta | None = None, neighbours: int | None = None) -> None:
        """Without a time-out, this process is alone. It joins all ranks, or groups of so many `neighbours`."""
        together = timeout is not None and dist.is_initialized() and dist.get_world_size() > 1
        self.group: Any = None
        if together and neighbours:
            self.group, _ = dist.new_subgroups(neighbours, timeout=timeout, backend="gloo")
        elif together:
            self.group = dist.new_group(backend="gloo", timeout=timeout)
        self.rank = dist.get_rank(self.group) if together else 0
        self.size = dist.get_world_size(self.group) if together else 1

    def share(self, value: T) -> list[T]:
        """Returns every rank's value."""
        values = [value] * self.size
        if self.group is not None:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value. Raises `Stopped` on all ranks once one has been signalled."""
        pairs = self.share((value, signals.received()))
        signal_number = max(received for _, received in pairs)
        if signal_number:
            raise stopped_by(signal_number)
        return [value for value, _ in pairs]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Runs `work`, and returns every rank's result. A failure that we can explain is raised on all ranks."""
        try:
            outcome: T | Exception = work()
        except (UserError, RunError, OSError) as error:
            if self.size == 1:
                raise
            outcome = error
        results = []
        for result in self.share(outcome):
            if isinstance(result, Exception):
                raise result
            results.append(result)
        return results

    def together(self, work: Callable[[], T]) -> T:
        """Runs `work`, and returns its own result. If it fails on any rank, for any reason, it raises on all."""
        try:
            result = work()
        except Stopped:
            raise
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They may hold the memory that ran out.
            self.share(f"rank {self.rank}: {first_line(error)}")
            raise
        failures = [failure for failure in self.share("") if failure]
        if failures:
            raise RunError(failures[0])
        return result

    def first(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and returns its result on every rank."""
        return self.each(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]

    def post(self, numbers: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Starts to share the numbers in the background. The result waits for every rank's."""
        if self.group is None:
            return lambda: [list(numbers)]
        mine = torch.tensor(numbers, dtype=torch.float64)
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        work = dist.all_gather(rows, mine, group=self.group, async_op=True)

        def collect() -> list[list[float]]:
            work.wait()
            return [row.tolist() for row in rows]

        return collect


def stopped_by(number: int) -> Stopped:
    name = signal.Signals(number).name
    return Stopped(f"Stopped by {name}. Nothing is lost: the same command continues the run.", number)
