"""What a run's callbacks have in common."""

import gc
import logging
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from lit_dreambooth.errors import Stopped, first_line
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

STARTING = "Starting, class images and caching"
"""The report counts the time before the first step under this name."""


class RunCallback(Callback):
    """A callback of one run, with two hooks that Lightning lacks."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer

    def before_setup(self) -> None:
        """This is called on all ranks once they have met, before the data is indexed."""

    def after_step(self) -> None:
        """This is called after each step, once the user's callbacks have done all that they do at that step."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not trainer.is_last_batch:
            self.after_step()


def succeeds(what: str, work: Callable[[], object]) -> bool:
    """Runs a job that training does not depend on. A failure is told, and the run goes on."""
    try:
        work()
        return True
    except Stopped:
        raise
    except Exception as error:
        log.debug("The cause:", exc_info=True)
        log.warning(f"{what} failed ({first_line(error)}). The run goes on, and the model is not affected.")
    gc.collect()
    gpu.empty_cache()
    return False


class EpochEnd(Checkpoint):
    """Calls `after_step` for an epoch's last step.

    EarlyStopping and ModelCheckpoint act at an epoch's end, and a checkpoint of that step must hold what they did.
    Lightning calls only a subclass of `Checkpoint` after them.
    """

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_last_batch:
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, RunCallback):
                    callback.after_step()
