"""Sample grids of the same prompts and seeds: before training, at an interval, and after it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.callbacks import side_files
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job import Job
from lit_dreambooth.parallel.strategy import SingleDevice
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.subjects import prompts_of
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.run.names import COMPARISON as COMPARISON
from lit_dreambooth.run.names import grid_file, grid_of
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.generation import seeds_for

log = logging.getLogger(__name__)


def file_of(step: int) -> str:
    return grid_file("step", step)


class SampleGrids(Callback):
    def __init__(self, job: Job, steps: StepLog) -> None:
        self.job, self.steps = job, steps

    @property
    def prompts(self) -> list[str]:
        return list(self.job.config.samples.prompts)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Damaged grids are made again before the network that trains takes its room on the device."""
        self.job.strategy.ranks.first(self._mend_grids)

    def _mend_grids(self) -> None:
        run = self.job.run
        for name in side_files.damaged_grids(run):
            png = None if name == COMPARISON else self._make_again(*grid_of(name))
            if png:
                run.write(name, png)
            else:
                run.discard([name])
            outcome = (
                "It is made again" if png or name == COMPARISON else "Its weights are not at hand, so it is removed"
            )
            log.warning(f"{run.name}/{name} is damaged. {outcome}.")

    def _weights_at(self, step: int) -> Mapping[str, Lazy] | None:
        if step == 0:
            lora = self.job.model.lora
            began_from_file = lora is not None and lora.layers is not None
            return None if began_from_file else {}
        try:
            saved = Checkpoint.open(self.job.run, step)
            saved.verify("weights")
        except ValueError:
            return None
        return saved.section("weights")

    def _make_again(self, kind: str, step: int) -> bytes | None:
        """On several devices, one of them may have no room for the whole network."""
        job = self.job
        if kind == "step":
            wanted = seeds_for(self.prompts, job.config.samples.images_per_prompt)
        else:
            wanted = seeds_for(prompts_of(job.scored_subjects), job.settings.validation.images_per_prompt)
        weights = self._weights_at(step) if wanted and isinstance(job.strategy, SingleDevice) else None
        if weights is None:
            return None
        title = "Before" if kind == "step" and step == 0 else f"Step {step:,}"
        return grid.grid(title, job.paint(wanted, job.load_network(weights)))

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
            pngs = [png for png in (run.read(file_of(0)), run.read(file_of(step))) if png and grid.is_whole(png)]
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
