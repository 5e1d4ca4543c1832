"""Samples fixed prompts at an interval, scores them, keeps the best checkpoint, and stops a run that gets no better."""

import logging
import math
import shutil
import time
from contextlib import suppress

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.metrics_file import MetricsFile
from lit_dreambooth.callbacks.run_callback import RunCallback, succeeds
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.callbacks.users_parts import call_validation_hooks
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job.monitors import BEST_SCORE
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.quality.history import History
from lit_dreambooth.quality.metrics import HeldOutLoss
from lit_dreambooth.quality.report import drawn
from lit_dreambooth.quality.scoring import SCORE
from lit_dreambooth.run import VALIDATION
from lit_dreambooth.run.names import grid_file

log = logging.getLogger(__name__)

SKIPPED_BYTES = 50e9
"""The most that the checkpoints of skipped validations may take. On a disk it is also at most half of what is free."""


class Validation(RunCallback):
    def __init__(self, trainer: RunTrainer, steps: StepLog, metrics: MetricsFile, checkpoints: Checkpoints) -> None:
        super().__init__(trainer)
        self.steps = steps
        self.metrics = metrics
        self.checkpoints = checkpoints
        self.settings = trainer.settings.validation
        self.history = History()
        self.evaluation = trainer.evaluation()
        self._held_out: DreamBoothDataModule | None = None
        self._last_seconds = 0.0
        self._has_skipped = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """All is encoded before the denoiser loads, since the text encoder may not fit beside it."""
        if not self.settings.every:
            return
        module = self.trainer.module
        module.sampling.embed_prompts(list(self.evaluation.seeds()), self.evaluation.scored_pairs)
        if self.settings.data:
            self._held_out = self.evaluation.indexed_held_out
            ranks = self.trainer.parallel.ranks
            self._held_out.prepare(base=module.model.frozen, ranks=ranks, first_step=0, last_step=1)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        trainer = self.trainer
        self.history = trainer.parallel.ranks.first(lambda: History.read(trainer.run))
        self.history.drop_after(trainer.global_step)
        if self.settings.every:
            self._say_if_guessed()
            protocol = self.evaluation.protocol()
            if self.history.steps and self.history.protocol != protocol:
                log.warning(
                    "The validation's prompts, sampling or encoders changed, so later scores are not comparable."
                )
            self.history.protocol = protocol
            if self._held_out:
                assert trainer.data.layout and trainer.data.images_at_once
                self._held_out.spread(trainer.data.layout, trainer.data.images_at_once)
        if self.history.steps:
            self.metrics.offer(self._logged(max(self.history.steps)))
        self._protect()
        trainer.parallel.ranks.first(self._mend_files)

    def _say_if_guessed(self) -> None:
        for subject in self.evaluation.scored_subjects:
            if subject.is_guessed:
                log.warning(
                    "These images have captions and no trigger, so a whole caption stands for {subject} in "
                    f"validation.prompts: {subject.prompts[0]!r}. Write the subject's words in its place."
                )

    def _mend_files(self) -> None:
        """A kill may have come after a step's scores, and before its checkpoint."""
        run = self.trainer.run
        if run.read_own(VALIDATION) is not None:
            self.history.write(run)

    def _protect(self) -> None:
        """A LoRA's checkpoints are small enough to keep all."""
        best = [self.history.best] if self.history.best else []
        scored = self.history.trained_steps if self.trainer.module.spec.lora else best
        self.checkpoints.protected = [*scored, *self.history.waiting_steps]
        self.checkpoints.scores = self.history.stored() if self.history.steps else None

    def _is_due(self, trainer: Trainer) -> bool:
        every = self.settings.every
        step = trainer.global_step
        return bool(every and step % every == 0 and step < trainer.max_steps and step not in self.history.steps)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due(trainer):  # The base's scores, or those that a stop cut short.
            self._validate()
        self._stop_if_stale()

    def after_step(self) -> None:
        if not self._is_due(self.trainer):
            return
        self.steps.drain()  # On a GPU the steps' times arrive late.
        if self.trainer.parallel.ranks.first(self._has_time):
            with suppress(Stopped):  # The checkpoint callback comes next, saves, and stops the run.
                self._validate()
                self._stop_if_stale()
        else:
            self._skip()

    def _skip(self) -> None:
        """Keeps the step's checkpoint, so that `evaluate --skipped` can score it."""
        ranks = self.trainer.parallel.ranks
        self.history.skipped[self.trainer.global_step] = ranks.first(self._has_room)
        ranks.first(lambda: self.history.write(self.trainer.run))
        self._keep_step()

    def _has_room(self) -> bool:
        """Spreads over the run as many checkpoints as fit."""
        trainer = self.trainer
        size = trainer.sizing.checkpoint_bytes()
        room = SKIPPED_BYTES
        if not trainer.run.is_remote:
            room = min(room, (shutil.disk_usage(trainer.run.root).free + size * len(self.history.waiting_steps)) / 2)
        so_far = math.ceil(room // size * trainer.global_step / trainer.max_steps)
        return len(self.history.waiting_steps) < so_far

    def finish(self) -> None:
        step = self.trainer.global_step
        if self.settings.every and step not in self.history.steps:
            self._validate()

    def _has_time(self) -> bool:
        """Spreads over the run as many validations as fit their share of its time, beside the first and the last."""
        trainer = self.trainer
        share = self.settings.max_share
        each = self._last_seconds
        spare = share / max(1 - share, 1e-9) * self.steps.seconds_per_step * trainer.max_steps - 2 * each
        fits = (len(self.history.trained_steps) + 1) * each <= spare * trainer.global_step / trainer.max_steps
        if not fits and not self._has_skipped:
            log.info(f"Skipping some validations, to keep them under {share:.0%} of the time (validation.max_share).")
        self._has_skipped |= not fits
        return fits

    @property
    def is_stale(self) -> bool:
        return bool(self.settings.patience and self.history.since_best >= self.settings.patience)

    def _stop_if_stale(self) -> None:
        if self.is_stale:
            log.info(f"Stopping early: val/score was best at step {self.history.best:,}.")
            self.trainer.should_stop = True

    @torch.no_grad()
    def _loss(self, data: DreamBoothDataModule) -> float:
        module = self.trainer.module
        ranks = self.trainer.parallel.ranks
        loss = HeldOutLoss(process_group=ranks.group, sync_on_compute=ranks.size > 1)

        def measure() -> None:
            for images in data.load_step(0).to(module.device).micro_batches:
                loss.update(module.errors(images)[0], images.weights)

        with evaluating(module.network, self.trainer.parallel), eager(), module.muted():
            ranks.together(measure)
        module.model.release_frozen()
        return float(loss.compute())

    def _validate(self) -> None:
        trainer = self.trainer
        step = trainer.global_step
        self.checkpoints.save_before_sampling()
        self.steps.drain()  # This raises if the run has diverged, which is no fault of the scoring.
        if step:  # The base is no candidate for the best model, so the user's callbacks are not told of it.
            call_validation_hooks(trainer, "on_validation_start", "on_validation_epoch_start")
        with self.steps.paused("Validating"):
            is_scored = succeeds(f"Scoring step {step:,}", self._score)
        if not is_scored:
            self.history.forget(step)
            self.evaluation.scorer.release(self.evaluation.scored_subjects)
            if step:
                self._skip()
            return
        self.metrics.offer(self._logged(step))
        if step:
            with self.steps.paused("Saving"):
                call_validation_hooks(trainer, "on_validation_epoch_end", "on_validation_end")
        self._keep_step()

    def _score(self) -> None:
        ranks = self.trainer.parallel.ranks
        step = self.trainer.global_step
        scorer = self.evaluation.scorer
        ranks.together(scorer.load)
        started = time.monotonic()
        pairs = self.evaluation.scored_pairs
        images = self.evaluation.generate(self.evaluation.seeds(), edits=pairs)
        values, each = scorer.measure_each(self.evaluation.scored_subjects, images, ranks, pairs)
        if self._held_out:
            values["loss"] = self._loss(self._held_out)
        values, each = ranks.first(lambda: (values, each))
        self.history.add_scored(step, values, each)
        ranks.together(lambda: self._publish(step, values, images) if ranks.rank == 0 else None)
        self._last_seconds = time.monotonic() - started

    def _keep_step(self) -> None:
        """Call once validation.json lists the step: a checkpoint that it lacks would not be protected after a kill."""
        self._protect()
        self.checkpoints.note_scores()
        self.checkpoints.keep_step()

    def _logged(self, step: int) -> dict[str, float]:
        history = self.history
        logged = {f"val/{name}": value for name, value in history.steps[step].items()}
        if history.best:
            logged[BEST_SCORE] = history.steps[history.best][SCORE]
        return logged

    def _publish(self, step: int, values: dict[str, float], images: dict) -> None:
        trainer = self.trainer
        history = self.history
        png = drawn(trainer.run, "validation", step, f"Step {step:,}", images, self.evaluation.scored_pairs)
        trainer.run.write(grid_file("validation", step), png)
        history.write(trainer.run)
        self.metrics.add(step, self._logged(step))
        for show in trainer.image_readers:
            show("validation", step, images)
        shown = ", ".join(
            f"{name} {value:.3f}" for name, value in values.items() if name not in (SCORE, "copy_of_photos")
        )
        mark = " (best)" if step == history.best else ""
        log.info(f"Step {step:,}: val/score {values[SCORE]:.3f}{mark}; {shown}")
