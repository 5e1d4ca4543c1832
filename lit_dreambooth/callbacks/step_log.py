"""Brings each step's figures from every device to its readers, a little later, so that no step waits for them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lit_dreambooth.callbacks import one_device
from lit_dreambooth.callbacks.run_callback import STARTING, RunCallback
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.parallel import clock, internals
from lit_dreambooth.planning.alone import Alone
from lit_dreambooth.system import gpu, pinning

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
    """What one device would take for all of the step's images. It is NaN if that could not be timed."""
    logged: dict[str, float] = field(default_factory=dict)
    """What a subclass or a callback gave to `self.log` in this step, on this rank."""

    @property
    def loss(self) -> float:
        return self.instance_loss + self.prior_loss


def _to_host(tensor: Tensor) -> Tensor:
    """Only queues the copy from a GPU. It is done once a later time of the stopwatch can be read."""
    return pinning.copy_of(tensor, non_blocking=True) if gpu.is_gpu(tensor.device) else tensor.cpu()


class StepLog(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self.readers: list[Callable[[Row], None]] = []
        self._on_device: deque[tuple[int, float, Callable[[], list[float]]]] = deque()
        self._in_transit: deque[tuple[int, float, Callable[[], list[list[float]]]]] = deque()
        self._waited = self.seconds_per_step = 0.0
        self._rows = 0
        self._logged: dict[int, dict[str, Any]] = {}
        self.alone: Alone | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch = clock.Stopwatch(pl_module.device)
        self._watch.start()
        self._inside_step = clock.Stopwatch(pl_module.device)
        self._times_one_device = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._times_one_device and one_device.is_wanted(self.trainer):
            with self.paused(STARTING):
                self.alone = one_device.measure(self.trainer, batch)
        self._times_one_device = False
        self._inside_step.start()

    @contextmanager
    def paused(self, activity: str) -> Iterator[None]:
        """Keeps sampling and saving out of the step's time, and counts them under their own names."""
        watch = getattr(self, "_watch", None) or clock.Stopwatch(self.trainer.module.device)
        watch.stop()
        started = time.monotonic()
        try:
            yield
        finally:
            self.trainer.seconds[activity] += time.monotonic() - started
            watch.start()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        strategy = self.trainer.parallel
        device = pl_module.device
        figures = _to_host(outputs["figures"])
        if "loss" in outputs:  # Without it, nothing has called `self.log`.
            logged = internals.logged_in_step(trainer).items()
            self._logged[trainer.global_step] = {name: _to_host(value) for name, value in logged}
        self._inside_step.stop()
        self._watch.stop()
        seconds = self._watch.take()
        inside = self._inside_step.take()
        exchange = strategy.exchange_seconds()
        update = strategy.update_watch.take()
        self._watch.start()
        waited = self.trainer.data.waited_seconds - self._waited
        self._waited += waited

        def read() -> list[float]:
            # `seconds` waits for the copy.
            return [seconds(), inside(), exchange(), waited, update(), *figures.tolist()]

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
            self._in_transit.append((step, rate, self.trainer.parallel.ranks.post(read())))
        while len(self._in_transit) > in_transit:
            step, rate, collect = self._in_transit.popleft()
            row = self._row(step, rate, collect())
            self._rows += 1
            self.seconds_per_step += (row.seconds - self.seconds_per_step) / self._rows
            computing = max(row.seconds - row.exchange_seconds - row.data_seconds, 0.0)
            waits = {"Communication": row.exchange_seconds, "Waiting for data": row.data_seconds}
            self.trainer.spend({"Training": computing, **waits})
            for reader in self.readers:
                reader(row)

    def _against_one_device(self, around: float, inside: float, exchange: float, update: float) -> tuple[float, float]:
        """Gives the seconds that a step lost to its exchanges, and those that one device would take for it."""
        alone = self.alone
        ranks = self.trainer.parallel.ranks.size
        if alone is None:
            return exchange, (around + inside if ranks == 1 else math.nan)
        if alone.update_seconds is not None:
            unsharded = alone.own_passes_seconds + alone.update_seconds / ranks
            return max(inside - unsharded, 0.0), around + alone.passes_seconds + alone.update_seconds
        if self.trainer.parallel.exchange.size > 1:  # A replayed pass's waits for tokens are not timed.
            exchange = max(exchange, inside - update - alone.own_passes_seconds)
        # Compiled passes are faster than those that were timed, and one device's would be too.
        gain = min(1.0, max(inside - exchange - update, 0.0) / alone.own_passes_seconds)
        return exchange, around + (inside if ranks == 1 else gain * alone.passes_seconds + update)

    def _row(self, step: int, rate: float, by_rank: list[list[float]]) -> Row:
        seconds, inside, exchange, waited, update, instance, prior, norm = zip(*by_rank, strict=True)
        around = min(whole - step - wait for whole, step, wait in zip(seconds, inside, waited, strict=True))
        lost, alone = self._against_one_device(max(around, 0.0), min(inside), min(exchange), min(update))
        copies = self.trainer.parallel.ranks_per_loss
        return Row(
            step=step,
            instance_loss=sum(instance) / copies,
            prior_loss=sum(prior) / copies,
            grad_norm=sum(norm) / len(norm),
            lr=rate,
            seconds=sum(seconds) / len(seconds),
            exchange_seconds=lost,
            data_seconds=max(waited),
            alone_seconds=alone,
            logged={name: float(value) for name, value in self._logged.pop(step, {}).items()},
        )
