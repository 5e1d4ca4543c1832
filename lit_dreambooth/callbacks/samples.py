"""Sample grids of the same prompts and seeds: before training, at an interval, and after it."""

from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job import Job
from lit_dreambooth.quality import grid
from lit_dreambooth.run import SAMPLES
from lit_dreambooth.training.painter import seeds_for

COMPARISON = f"{SAMPLES}/before-after.png"


def file_of(step: int) -> str:
    return f"{SAMPLES}/step-{step:08d}.png"


class SampleGrids(Callback):
    def __init__(self, job: Job, steps: StepLog) -> None:
        self.job, self.steps = job, steps

    @property
    def prompts(self) -> list[str]:
        return list(self.job.config.samples.prompts)

    def _is_due(self, trainer: Trainer) -> bool:
        every, step = self.job.config.samples.every, trainer.global_step
        return step == 0 or bool(every and step % every == 0 and step < trainer.max_steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step, job = trainer.global_step, self.job
        if self._is_due(trainer) and not (step and job.strategy.ranks.first(lambda: job.run.exists(file_of(step)))):
            self.write(f"Step {step:,}" if step else "Before")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._is_due(trainer):
            with suppress(Stopped):  # The checkpoint callback comes next, saves, and stops the run.
                self.write(f"Step {trainer.global_step:,}")

    def write_last(self) -> None:
        run, step = self.job.run, self.job.trainer.global_step
        self.write(f"After {step:,} steps")
        if self.prompts and self.job.trainer.is_global_zero:
            pngs = [png for png in (run.read(file_of(0)), run.read(file_of(step))) if png]
            run.write(COMPARISON, grid.side_by_side(*pngs))

    def write(self, title: str) -> None:
        job, step = self.job, self.job.trainer.global_step
        if not self.prompts:
            return
        with self.steps.paused("Sampling"):
            images = job.paint(seeds_for(self.prompts, job.config.samples.images_per_prompt))
            job.strategy.ranks.first(lambda: job.run.write(file_of(step), grid.grid(title, images)))
            for show in job.image_readers:
                show("samples", step, images)
