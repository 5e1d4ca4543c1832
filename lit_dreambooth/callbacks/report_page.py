"""Keeps report.html up to date while the run trains, and leaves it true when the run stops."""

from functools import partial

from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks.run_callback import RunCallback, succeeds
from lit_dreambooth.callbacks.samples import SampleGrids
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.callbacks.validation import Validation
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.quality.report import State
from lit_dreambooth.run import REPORT_PAGE


class ReportPage(RunCallback):
    """It comes after the checkpoints, so that the page can link to a step's LoRA."""

    def __init__(self, trainer: RunTrainer, steps: StepLog, grids: SampleGrids, scores: Validation) -> None:
        super().__init__(trainer)
        self.steps = steps
        self.grids = grids
        self.scores = scores
        self._is_live = False

    def _write(self, state: State) -> None:
        write = partial(self.trainer.write_report_page, self.scores.evaluation, state)
        self._is_live = succeeds(f"Writing {REPORT_PAGE}", write) and state == "running"

    def _update(self) -> None:
        with self.steps.paused("Sampling"):
            self.trainer.parallel.ranks.first(partial(self._write, "running"))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.grids.prompts or self.scores.settings.every:
            self._update()

    def after_step(self) -> None:
        step = self.trainer.global_step
        if step == self.grids.last_step or step in self.scores.history.steps:
            self._update()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._is_live:
            self._write("stopped" if isinstance(exception, Stopped | KeyboardInterrupt) else "failed")
