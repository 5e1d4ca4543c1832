"""Ends a job one of whose ranks has died or frozen, and names the rank."""

import logging
import os

from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.clusters import slurm
from lit_dreambooth.errors import RunError
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.parallel import children
from lit_dreambooth.parallel.watchdog import Watchdog

log = logging.getLogger(__name__)


def _end_job(reason: str) -> None:
    log.error(reason)
    children.end_all()
    slurm.end_step()
    os._exit(1)


class RankWatch(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self._watchdog: Watchdog | None = None

    def before_setup(self) -> None:
        ranks = self.trainer.parallel.ranks
        if ranks.size > 1:
            self._watchdog = Watchdog(ranks, self.trainer.settings.timeout, _end_job)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        reason = self._watchdog and isinstance(exception, RuntimeError) and self._watchdog.explain(exception)
        self.teardown(trainer, pl_module, "fit")
        if reason:
            raise RunError(reason) from exception

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._watchdog:
            self._watchdog.stop()
