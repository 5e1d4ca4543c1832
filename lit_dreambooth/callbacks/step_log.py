"""Brings each step's figures from every device to its readers, a little later, so that no step waits for them."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.job import Job
from lit_dreambooth.parallel import clock
from lit_dreambooth.process import gpu

STEPS_AHEAD = 2
"""How many steps the host may queue on a GPU before it reads the figures of an earlier one."""


@dataclass(frozen=True)
class Row:
    """One step, over all ranks."""

    step: int
    instance_loss: float
    prior_loss: float
    """Already weighted."""
    grad_norm: float
    lr: float
    seconds: float
    exchange_seconds: float
    """On the rank that waited least: the others also wait for it."""
    data_seconds: float
    alone_seconds: float
    """What one device would take for all of the step's images."""

    @property
    def loss(self) -> float:
        return self.instance_loss + self.prior_loss


class StepLog(Callback):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.readers: list[Callable[[Row], None]] = []
        self._on_device: deque[tuple[int, float, Callable[[], list[float]]]] = deque()
        self._in_transit: deque[tuple[int, float, Callable[[], list[list[float]]]]] = deque()
        self._waited = self.seconds_per_step = 0.0
        self._rows = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = clock.Stopwatch(pl_module.device)
        self._watch.start()

    @contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Keeps sampling and saving out of the step's time, and counts them under their own names."""
        watch = getattr(self, "_watch", None) or clock.Stopwatch(self.job.model.device)
        watch.stop()
        started = time.monotonic()
        try:
            yield
        finally:
            self.job.seconds[activity] += time.monotonic() - started
            watch.start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        strategy, device = self.job.strategy, pl_module.device
        figures = outputs["figures"].to("cpu", non_blocking=gpu.is_gpu(device))
        self._watch.stop()
        seconds, exchange, update = self._watch.take(), strategy.exchange_seconds(), strategy.update_watch.take()
        self._watch.start()
        waited, self._waited = self.job.data.waited_seconds - self._waited, self.job.data.waited_seconds

        def read() -> list[float]:
            return [seconds(), exchange(), waited, update(), *figures.tolist()]  # `seconds` waits for the copy.

        self._on_device.append((trainer.global_step, outputs["lr"], read))
        self._pass_on(
            on_device=STEPS_AHEAD if gpu.is_gpu(device) else 0, in_transit=1 if strategy.ranks.size > 1 else 0
        )

    def drain(self) -> None:
        """Waits until the readers have seen every step so far. Call on all ranks."""
        self._pass_on(on_device=0, in_transit=0)

    def _pass_on(self, on_device: int, in_transit: int) -> None:
        while len(self._on_device) > on_device:
            step, rate, read = self._on_device.popleft()
            self._in_transit.append((step, rate, self.job.strategy.ranks.post(read())))
        while len(self._in_transit) > in_transit:
            step, rate, collect = self._in_transit.popleft()
            seconds, exchange, waited, update, instance, prior, norm = zip(*collect(), strict=True)
            passes = sum(seconds) - sum(exchange) - sum(waited) - sum(update)
            times = (sum(seconds) / len(seconds), min(exchange), max(waited), passes + max(update))
            self._rows += 1
            self.seconds_per_step += (times[0] - self.seconds_per_step) / self._rows
            computing = max(times[0] - times[1] - times[2], 0.0)
            self.job.spend({"Training": computing, "Communication": times[1], "Waiting for data": times[2]})
            tp_size = self.job.strategy.tp_size()
            for reader in self.readers:
                reader(Row(step, sum(instance) / tp_size, sum(prior) / tp_size, sum(norm) / len(norm), rate, *times))
