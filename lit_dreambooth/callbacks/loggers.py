"""Gives the Trainer's loggers the run's hyperparameters and its images."""

from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from PIL.Image import Image

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.job import identity
from lit_dreambooth.run import saved_config


def _flat(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in values.items():
        found |= _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return found


class Loggers(RunCallback):
    """The logger that the `wandb` keys add has all of this from its own callback."""

    _loggers: tuple[Logger, ...] = ()

    def before_setup(self) -> None:
        self._loggers = tuple(self.trainer.loggers)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not (self._loggers and trainer.is_global_zero):
            return
        self.trainer.image_readers.append(self._show)
        if self.trainer.asked_for("enable_autolog_hparams") is not False:
            # The module's own hyperparameters hold no chosen values, and may hold a signed URL.
            values = _flat(saved_config.for_saving(identity.config_of(self.trainer)))
            for logger in self._loggers:
                logger.log_hyperparams(values)
                logger.save()

    def _show(self, kind: str, step: int, images: dict[str, list[Image]]) -> None:
        for logger in self._loggers:
            if isinstance(logger, TensorBoardLogger):
                for prompt, theirs in images.items():
                    pixels = np.stack([np.asarray(image) for image in theirs])
                    logger.experiment.add_images(f"{kind}/{prompt}", pixels, step, dataformats="NHWC")
            elif hasattr(logger, "log_image"):
                captions = [prompt for prompt, theirs in images.items() for _ in theirs]
                pictures = [image for theirs in images.values() for image in theirs]
                logger.log_image(kind, pictures, step=step, caption=captions)
