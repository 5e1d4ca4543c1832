"""Sample grids of the same prompts and seeds: before training, at an interval, and after it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial

from lightning.pytorch import LightningModule, Trainer
from PIL.Image import Image

from lit_dreambooth.callbacks import side_files
from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.run_callback import RunCallback, succeeds
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job import places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.generation import seeds_for
from lit_dreambooth.model.network import Network
from lit_dreambooth.parallel.strategy import SingleDevice
from lit_dreambooth.planning.grids import Pace
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.edits import Edit
from lit_dreambooth.quality.report import drawn, write_full_images
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.run.names import COMPARISON, grid_file, grid_of
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)


def file_of(step: int) -> str:
    return grid_file("step", step)


class SampleGrids(RunCallback):
    def __init__(self, trainer: RunTrainer, steps: StepLog, checkpoints: Checkpoints) -> None:
        super().__init__(trainer)
        self.steps = steps
        self.checkpoints = checkpoints
        self.last_step: int | None = None
        """This job's newest grid is of this step."""

    @cached_property
    def _rows(self) -> dict[str, Edit | None]:
        return self.trainer.evaluation().samples.rows

    @property
    def prompts(self) -> list[str]:
        """An edit is here by its name."""
        return list(self._rows)

    @property
    def _edits(self) -> dict[str, Edit]:
        return {name: edit for name, edit in self._rows.items() if edit}

    @cached_property
    def _pace(self) -> Pace:
        return self.trainer.grid_pace()

    def _images(self, is_last: bool, network: Network | None = None) -> dict[str, list[Image]]:
        """An earlier grid has the first of the last one's seeds."""
        pace = self._pace
        count, steps = (pace.last_images, pace.last_steps) if is_last else (pace.images, pace.steps)
        evaluation = self.trainer.evaluation()
        usual = seeds_for(self.prompts, evaluation.samples.in_force().images_per_prompt or 1)
        own = {name: edit.seed for name, edit in self._edits.items() if edit.seed is not None}
        firsts = {name: own.get(name, seeds[0]) for name, seeds in usual.items()}
        wanted = {name: range(first, first + count) for name, first in firsts.items()}
        return evaluation.generate(wanted, network, self._edits, steps)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Damaged grids are made again before the network that trains takes its room on the device."""
        if self.trainer.settings.samples.base:
            self.trainer.parallel.ranks.each(lambda: places.fetch_sample_base(self.trainer))
        for outdated in ("_rows", "_pace"):  # The Trainer may fit again, with other data.
            vars(self).pop(outdated, None)
        self.trainer.module.sampling.embed_prompts(self.prompts, self._edits)
        self.trainer.parallel.ranks.first(self._mend_grids)

    def _mend_grids(self) -> None:
        run = self.trainer.run
        for name in side_files.damaged_grids(run):
            succeeds(f"Mending {run.name}/{name}", partial(self._mend_grid, name))

    def _mend_grid(self, name: str) -> None:
        run = self.trainer.run
        png = None if name == COMPARISON else self._make_again(*grid_of(name))
        if png:
            run.write(name, png)
        else:
            run.discard([name])
        outcome = "It is made again" if png or name == COMPARISON else "Its weights are not at hand, so it is removed"
        log.warning(f"{run.name}/{name} is damaged. {outcome}.")

    def _weights_at(self, step: int) -> Mapping[str, Lazy] | None:
        if step == 0:
            lora = self.trainer.module.spec.lora
            began_from_file = (lora is not None and lora.layers is not None) or self.trainer.settings.start_from
            return None if began_from_file else {}
        try:
            saved = Checkpoint.open(self.trainer.run, step)
            saved.verify("weights")
        except ValueError:
            return None
        return saved.section("weights")

    def _make_again(self, kind: str, step: int) -> bytes | None:
        """On several devices, one of them may have no room for the whole network."""
        trainer = self.trainer
        evaluation = trainer.evaluation()
        is_made = self.prompts if kind == "step" else trainer.settings.validation.every
        weights = self._weights_at(step) if is_made and isinstance(trainer.parallel, SingleDevice) else None
        if weights is None:
            return None
        edits = self._edits if kind == "step" else evaluation.scored_pairs
        title = "Before" if kind == "step" and step == 0 else f"Step {step:,}"
        trainer.module.sampling.embed_prompts(self.prompts if kind == "step" else list(evaluation.seeds()), edits)
        trainer.module.model.release_frozen()
        network = trainer.module.model.network_with(
            weights, trainer.module.spec.sampled_family(trainer.settings.samples)
        )
        if kind == "step":
            return drawn(trainer.run, kind, step, title, self._images(step >= trainer.max_steps, network), edits)
        return drawn(trainer.run, kind, step, title, evaluation.generate(evaluation.seeds(), network, edits), edits)

    def _is_due(self, trainer: Trainer) -> bool:
        every = self._pace.every
        step = trainer.global_step
        return step == 0 or bool(every and step % every == 0 and step < trainer.max_steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        step = trainer.global_step
        trainer = self.trainer
        if self._is_due(trainer) and not (
            step and trainer.parallel.ranks.first(lambda: trainer.run.exists(file_of(step)))
        ):
            self.write(f"Step {step:,}" if step else "Before")

    def after_step(self) -> None:
        trainer = self.trainer
        if self._is_due(trainer):
            with suppress(Stopped):  # The checkpoint callback comes next, saves, and stops the run.
                self.write(f"Step {trainer.global_step:,}")

    def write_last(self) -> bool:
        """Says whether there is a comparison of the first grid with the last."""
        run = self.trainer.run
        step = self.trainer.global_step
        is_written = self.write(f"After {step:,} steps", is_last=True)
        if is_written and self.trainer.is_global_zero:
            pngs = [png for png in (run.read(file_of(0)), run.read(file_of(step))) if png and grid.is_whole(png)]
            are_edits = all(edit and edit.references for edit in self._rows.values())
            pngs = pngs[-1:] if are_edits else pngs  # An edit's row has its first images already.
            run.write(COMPARISON, grid.side_by_side(*pngs))
        return is_written

    def write(self, title: str, is_last: bool = False) -> bool:
        if not self.prompts:
            return False
        self.checkpoints.save_before_sampling()
        with self.steps.paused("Sampling"):
            is_written = succeeds(
                f"The grid of step {self.trainer.global_step:,}", partial(self._sample, title, is_last)
            )
        self.last_step = self.trainer.global_step
        self.checkpoints.note_grid()  # Where it has failed, `generate` can make its images later.
        return is_written

    def _sample(self, title: str, is_last: bool) -> None:
        trainer = self.trainer
        step = trainer.global_step
        images = self._images(is_last)

        def publish() -> None:
            if trainer.is_global_zero:
                write_full_images(trainer.run, step, images)
                trainer.run.write(file_of(step), drawn(trainer.run, "step", step, title, images, self._edits))
            for show in trainer.image_readers:
                show("samples", step, images)

        trainer.parallel.ranks.together(publish)
