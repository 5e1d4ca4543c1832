"""The run's progress bar. One of Lightning's among the callbacks takes its place."""

from collections import deque

from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.system.console import Progress


class ProgressBar(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self._shown: Progress | None = None
        self._recent: deque[Row] = deque(maxlen=64)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.trainer.asked_for("enable_progress_bar") is not False and not trainer.progress_bar_callback:
            self._shown = Progress(trainer.max_steps, "Training", "steps", done=trainer.global_step)

    def read(self, row: Row) -> None:
        self._recent.append(row)
        if self._shown:
            count = len(self._recent)
            speed = count * self.trainer.data.images_per_step / sum(row.seconds for row in self._recent)
            self._shown.update(1, f"{speed:.3g} images/s, loss {sum(row.loss for row in self._recent) / count:.4f}")

    def close(self) -> None:
        if self._shown:
            self._shown.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.close()
