"""Where a step's time goes. On several devices it says early whether they pay, and what would make them."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from lit_dreambooth.callbacks.step_log import Row, StepLog
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.parallel.ddp import DDP
from lit_dreambooth.parallel.sync.cost import Link, Workload
from lit_dreambooth.planning import advice, splitting

log = logging.getLogger(__name__)

WARM_UP_STEPS = 3
EXPLAIN_AFTER_STEPS = 8
TIMES = ("seconds", "exchange_seconds", "data_seconds", "alone_seconds")


class Throughput:
    def __init__(self, trainer: RunTrainer, steps: StepLog | None = None) -> None:
        self.trainer = trainer
        self._steps = steps
        self._seen = self._timed = 0
        self._totals: Counter[str] = Counter()
        self._advice: list[str] = []

    def read(self, row: Row) -> None:
        self._seen += 1
        if self._seen <= WARM_UP_STEPS + 1:  # A run that ends inside its warm-up is timed by its last step.
            self._timed = 0
            self._totals = Counter()
        self._timed += 1
        self._totals.update({name: getattr(row, name) for name in TIMES})
        trainer = self.trainer
        last = row.step == trainer.max_steps
        if self._seen == EXPLAIN_AFTER_STEPS or last:
            if trainer.is_global_zero and self._seen <= EXPLAIN_AFTER_STEPS:
                self._explain()
            numbers = {f"speed/{key}": value for key, value in self.figures().items() if isinstance(value, float)}
            for logger in trainer.loggers:
                logger.log_metrics(numbers, step=row.step)

    def _mean(self, name: str) -> float:
        return self._totals[name] / self._timed

    def _knows_communication(self) -> bool:
        """A sharded strategy's is known only from the timing of one device."""
        is_sharded = self.trainer.parallel.shards_optimizer and self.trainer.world_size > 1
        return not (is_sharded and math.isnan(self._mean("alone_seconds")))

    def figures(self) -> dict[str, Any]:
        if not self._timed:
            saved = self.trainer.module.spec.resumes
            return dict(saved.manifest["speed"]) if saved else {}
        seconds, exchange, data, alone = map(self._mean, TIMES)
        images = self.trainer.data.images_per_step
        is_split = self._knows_communication()
        return {
            "seconds_per_step": seconds,
            "images_per_second": images / seconds,
            "compute_share": max(0.0, 1 - (exchange + data) / seconds) if is_split else None,
            "communication_share": min(1.0, exchange / seconds) if is_split else None,
            "data_wait_share": min(1.0, data / seconds),
            "one_device_images_per_second": None if math.isnan(alone) else images / max(alone, 1e-9),
            "timed_steps": self._timed,
            "advice": self._advice,
        }

    def _explain(self) -> None:
        alone = self._steps.alone if self._steps else None
        if self.trainer.world_size > 1 and self._knows_communication():
            self._explain_devices(fits_one=not alone or alone.fits)
        if alone and alone.waits_for_host:
            graphs = ", and so would --model.cuda_graphs true" if self.trainer.module.model.suits_cuda_graphs else ""
            log.info(
                f"The GPU waits for the CPU: {alone.fixed_share:.0%} of a pass does not depend on its images. "
                f"More GPUs cannot share that. More images in a pass would use it better{graphs}."
            )

    def _explain_devices(self, fits_one: bool) -> None:
        trainer = self.trainer
        strategy = trainer.parallel
        seconds, exchange, data, alone = map(self._mean, TIMES)
        compute = max(seconds - exchange - data, 1e-9)
        devices = trainer.world_size
        images = trainer.data.images_per_step
        work = Workload(list(trainer.sizing.trained_shapes.values()), devices, compute)
        link = None
        if isinstance(strategy, DDP):
            link = strategy.link
            work = replace(strategy.workload or work, compute_seconds=compute)
        if link and strategy.sync.mode == "local":  # These few steps need not hold a whole period.
            exchange = work.exchange_seconds(strategy.sync, link)
            seconds = compute + exchange + data
        link = link or Link(trainer.sizing.bytes_per_step(work) / max(exchange, 1e-6))
        now = images / seconds
        one_device = images / max(alone, 1e-9)
        against = f", against about {one_device:.3g} on one ({now / one_device:.2f} times)"
        log.info(
            f"Speed:    {now:.3g} images/s on {devices} devices{'' if math.isnan(alone) else against}. A step takes "
            f"{seconds:.3g} s: {compute:.3g} s compute, {exchange:.3g} s communication, {data:.3g} s waiting for data."
        )
        is_timed = not math.isnan(alone)
        efficiency = now / (devices * one_device) if is_timed else compute / seconds
        if trainer.sizing.split > 1:
            self._explain_split(seconds, (alone if is_timed else devices * compute) / images, efficiency)
            return
        if efficiency >= advice.PAYING_EFFICIENCY:
            return
        work = replace(work, alone_seconds=alone if is_timed else None)
        fixes = trainer.sizing.speed_fixes(work, link, one_device if is_timed and fits_one else 0.0, trainer.num_nodes)
        self._advice = [fix.line(now) for fix in fixes if fix.helps(now)]
        if data > 0.1 * seconds:
            self._advice.insert(
                0, f"--data.cache on: about {images / (seconds - data):.3g} images/s with no wait for data"
            )
        if images % devices:
            self._advice.append(f"A step's {images} images do not divide over {devices} devices, so some idle.")
        cause = ""
        if exchange > 0.1 * seconds:
            cause = f" Communication takes {exchange / seconds:.0%} of a step."
        log.warning(
            "\n  ".join([f"{devices} devices should be faster than this.{cause} What would help:", *self._advice])
        )

    def _explain_split(self, step_seconds: float, image_seconds: float, efficiency: float) -> None:
        trainer = self.trainer
        sizing = trainer.sizing
        devices = trainer.world_size
        gradients = splitting.gradient_seconds(sizing, devices, sizing.gradients_link or Link(math.inf))
        price = splitting.Price(sizing, devices, trainer.num_nodes, image_seconds, step_seconds, gradients)
        now = price.images_per_second
        if efficiency >= splitting.PAYING_EFFICIENCY:
            log.info(f"          In place of splitting, {price.larger_batch().line(now)}.")
        else:
            self._advice = [fix.line(now) for fix in price.fixes()]
            log.warning("\n  ".join([f"{devices} devices should be faster than this. What would help:", *self._advice]))
