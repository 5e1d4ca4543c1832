"""Saves at step boundaries: every so many steps or minutes, and when a signal asks the run to stop."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks import kept_loras
from lit_dreambooth.callbacks.metrics_file import MetricsFile
from lit_dreambooth.callbacks.nan_watch import NanWatch
from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.callbacks.setup import Setup
from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.callbacks.throughput import Throughput
from lit_dreambooth.callbacks.users_parts import STOPPED_BY, pack_states
from lit_dreambooth.job import monitors
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model import state
from lit_dreambooth.parallel.ranks import Ranks, stopped_by
from lit_dreambooth.planning.memory import host_room
from lit_dreambooth.run import checkpoint, names
from lit_dreambooth.system import signals

BACKGROUND_FROM_BYTES = 100_000_000


class Checkpoints(RunCallback):
    def __init__(
        self, trainer: RunTrainer, setup: Setup, steps: StepLog, metrics: MetricsFile, nans: NanWatch, speed: Throughput
    ) -> None:
        super().__init__(trainer)
        self.run_setup = setup
        self.steps = steps
        self.metrics = metrics
        self.nans = nans
        self.speed = speed
        self.protected: list[int] = []
        """These steps are never pruned, for their scores' sake."""
        self._with_grids: set[int] = set()
        """These are never pruned either. An adapter's checkpoints are small enough to keep all that can be judged."""
        self.scores: dict[str, Any] | None = None
        """A copy of validation.json, from which a damaged one is made again."""
        self._saved_step = 0
        self._lora_step = 0
        self._is_provisional = False
        """The newest checkpoint was saved before its step's samples, and the older ones are still to be pruned."""
        self._saved_states: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._votes: deque[Callable[[], list[list[float]]]] = deque()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_at = time.monotonic()
        self._saved_step = trainer.global_step
        if self.trainer.module.spec.resumes:
            self.nans.restore(self.trainer.module.spec.resumes)
        self._with_grids = self.trainer.parallel.ranks.first(self._steps_with_grids)
        self.trainer.parallel.ranks.first(lambda: kept_loras.mend(self.trainer, self._kept))
        self._lora_step = trainer.global_step if trainer.global_step in self._kept else 0

    def _steps_with_grids(self) -> set[int]:
        grids = map(names.grid_of, self.trainer.run.own([names.GRIDS]) if self.trainer.module.spec.lora else ())
        return {step for kind, step in grids if kind == "step" and step}

    @property
    def _kept(self) -> list[int]:
        return sorted({*self.protected, *self._with_grids})

    def note_grid(self) -> None:
        """Keeps an adapter's checkpoint of this step. `after_step` writes its LoRA, once the scores are in too."""
        if self.trainer.module.spec.lora and self.trainer.global_step:
            self._with_grids.add(self.trainer.global_step)

    def save_before_sampling(self) -> None:
        """Saves the step now if it will be saved at all, since sampling may end the process. Call on all ranks."""
        trainer = self.trainer
        parallel = trainer.parallel
        if trainer.global_step == self._saved_step:
            return
        is_kept = bool(trainer.module.spec.lora)
        is_overdue = not parallel.sync.trains_apart and parallel.ranks.first(self._is_overdue)
        if is_kept or self._is_due_by_steps() or is_overdue:
            self.save(required=is_kept, prunes=False)
            parallel.ranks.first(self._wait)
            self._is_provisional = self._saved_step == trainer.global_step

    def note_scores(self) -> None:
        """Saves the step again if its scores have changed a callback's state, or if it is as small as a LoRA's."""

        def is_outdated() -> bool:
            states, tensors = pack_states(self.trainer)
            return bool(self.trainer.module.spec.lora or tensors or states != self._saved_states)

        if self._is_provisional and self.trainer.parallel.ranks.first(is_outdated):
            self._saved_step = 0
            self.save()

    def _is_due_by_steps(self) -> bool:
        every = self.trainer.settings.checkpoint_every
        return bool(every and self.trainer.global_step % every == 0)

    def keep_step(self) -> None:
        """Saves this step and its LoRA, if it is one to keep. Call on all ranks."""
        step = self.trainer.global_step
        if step in self._kept and step != self._lora_step:
            self.save()
            self.trainer.parallel.ranks.first(lambda: kept_loras.write(self.trainer, step))
            self._lora_step = step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The step that is resumed gets its grid now, if a stop cut that short."""
        if trainer.global_step in self._with_grids:
            self.trainer.parallel.ranks.first(lambda: kept_loras.mend(self.trainer, [trainer.global_step]))

    def after_step(self) -> None:
        trainer = self.trainer
        strategy = self.trainer.parallel
        step = trainer.global_step
        if self._is_provisional:
            self._is_provisional = False
            strategy.ranks.first(self.prune)
        if step == trainer.max_steps or trainer.should_stop:
            return
        self.keep_step()
        self._votes.append(strategy.ranks.post([signals.received(), self._is_overdue()]))
        # Ranks that train apart would lose time by meeting every step, so they count the votes a step late.
        stop = due = 0.0
        late_by = 1 if strategy.sync.trains_apart else 0
        if len(self._votes) > late_by:
            stop, due = map(max, zip(*self._votes.popleft()(), strict=True))
        is_due_by_time = due and not self._saving_would_average()
        is_due_by_steps = self._is_due_by_steps()
        if stop or is_due_by_time or is_due_by_steps:
            # Under `sparse` the ranks never agree, so the clock would choose when they average.
            self.save(required=bool(stop), settles=bool(stop or is_due_by_steps))
        if stop:
            raise stopped_by(int(stop))

    def _is_overdue(self) -> bool:
        """Rank 0's clock decides, and lets a write in the background end first, so that no step waits for it."""
        minutes = self.trainer.settings.checkpoint_every_minutes
        if minutes is None or self.trainer.parallel.ranks.rank != 0 or (self._writing and not self._writing.done()):
            return False
        return time.monotonic() - self._saved_at >= 60 * minutes

    def _saving_would_average(self) -> bool:
        """Ranks that train apart and share no folder save their average. The clock must not choose when they do."""
        sync = self.trainer.parallel.sync
        are_apart = sync.mode == "local" and self.trainer.global_step % sync.period != 0
        return are_apart and not self.run_setup.folder_is_shared

    def save_last(self) -> None:
        self.steps.drain()
        self.nans.check_end()
        if self.trainer.parallel.settle():
            self._saved_step = self._lora_step = 0
        self.save()

    def save(self, required: bool = True, settles: bool = True, prunes: bool = True) -> None:
        """Call on all ranks. One that is not `required` may be written in the background, or be left out for NaN.

        Ranks that differ and share no folder save their average if it `settles`, and else rank 0's model.
        """
        trainer = self.trainer
        ranks = self.trainer.parallel.ranks
        step = self.trainer.global_step
        if step == self._saved_step:
            return ranks.first(self._wait) if required else None
        with self.steps.paused("Saving"):
            while self._votes:
                self._votes.popleft()()
            self.steps.drain()
            if self.nans.is_suspect and not required:  # It would push the last sound checkpoint out.
                return
            if self.nans.bad_losses:
                raise self.nans.error()
            ranks.first(trainer.run.check_lock)
            ranks.first(self.metrics.make_durable)
            ranks.first(self.run_setup.bind_choices)
            was_auto = trainer.settings.sync == "auto" and ranks.size > 1 and not trainer.parallel.shards_optimizer
            facts = {**self.run_setup.facts, "speed": self.speed.figures(), "sync_was_auto": was_auto}
            facts |= {"prompts": trainer.data.prompts, "seconds": trainer.seconds, "divergence": self.nans.state()}
            facts |= {"triggers": trainer.data.triggers, "warnings": trainer.warnings()}
            facts["plain_layers"] = trainer.module.model.plain_layers
            if self.scores:
                facts["validation"] = self.scores
            facts[STOPPED_BY] = monitors.rule_that_stopped(trainer)
            facts[state.STATES], tensors = pack_states(trainer)
            self._saved_states = facts[state.STATES]
            ranks.first(self._wait)
            is_shared = self.run_setup.folder_is_shared
            snapshot = state.Snapshot.of(trainer.module.network, trainer.parallel, facts, is_shared, tensors, settles)
            protected = self._kept
            keep = trainer.settings.keep_checkpoints

            def write(writers: Ranks) -> None:
                snapshot.write(trainer.run, step, writers)
                if prunes:
                    writers.first(lambda: checkpoint.prune(trainer.run, step, keep, protected))

            if required or not ranks.first(lambda: self._suits_background(snapshot)):
                write(ranks)
            elif ranks.rank == 0:
                snapshot.copy_to_host()
                self._writing = self._thread.submit(write, Ranks())
            self._saved_at = time.monotonic()
            self._saved_step = step

    def prune(self) -> None:
        """Removes the older checkpoints that a provisional one, or a kill, has left."""
        trainer = self.trainer
        checkpoint.prune(trainer.run, trainer.global_step, trainer.settings.keep_checkpoints, self._kept)

    def _suits_background(self, snapshot: state.Snapshot) -> bool:
        """Rank 0 holds all of it, it is slow to write, and the host has ample room for a copy."""
        is_slow = snapshot.size >= BACKGROUND_FROM_BYTES or self.trainer.run.is_remote
        return is_slow and not (snapshot.together or snapshot.facts["replicas"]) and snapshot.size < host_room() / 3

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._thread.shutdown()  # The last good state still gets to its file.
