"""The one progress bar."""

from collections import deque

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.job import Job
from lit_dreambooth.process.console import Progress


class ProgressBar(Callback):
    def __init__(self, job: Job) -> None:
        self.job = job
        self._shown: Progress | None = None
        self._recent: deque[Row] = deque(maxlen=64)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.job.config.trainer.enable_progress_bar is not False:
            self._shown = Progress(trainer.max_steps, "Training", "steps", done=trainer.global_step)

    def read(self, row: Row) -> None:
        self._recent.append(row)
        if self._shown:
            count = len(self._recent)
            speed = count * self.job.data.images_per_step / sum(row.seconds for row in self._recent)
            self._shown.update(1, f"{speed:.3g} images/s, loss {sum(row.loss for row in self._recent) / count:.4f}")

    def close(self) -> None:
        if self._shown:
            self._shown.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.close()
