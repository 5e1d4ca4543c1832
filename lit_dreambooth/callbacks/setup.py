"""Locks the run's folder, compares the job with the run that is in it, and restores that run."""

import logging
import math
import time
from typing import Any

import psutil
from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth import __version__, storage
from lit_dreambooth.callbacks import side_files, summary
from lit_dreambooth.callbacks.comparison import Comparison
from lit_dreambooth.callbacks.run_callback import STARTING, RunCallback
from lit_dreambooth.callbacks.users_parts import STOPPED_BY
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import fork, monitors, places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model import state
from lit_dreambooth.model.memory_plan import AUTO, LOSSY_KEYS
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.sync.cost import Sync
from lit_dreambooth.run import CONFIG, MODEL, checkpoint, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class AlreadyFinished(Exception):
    pass


class Setup(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self.facts: dict[str, Any] = {}
        """What a checkpoint says of the run that wrote it."""
        self.folder_is_shared = True
        self._open_keys: list[str] = []
        """The saved config still has `auto` for these, since a choice binds only once a checkpoint exists."""

    def before_setup(self) -> None:
        """The checkpoint is found before the data is indexed, since it says by which rules the data is read."""
        trainer = self.trainer
        run = trainer.run
        ranks = trainer.parallel.ranks
        ranks.first(run.lock)
        self.folder_is_shared = self._all_see_folder()
        manifest = ranks.first(lambda: getattr(checkpoint.newest(run), "manifest", None))
        saved = Checkpoint(run, manifest) if manifest else None
        trainer.module.model.resume_from(saved)
        trainer.earlier_warnings = saved.manifest.get("warnings", []) if saved else []
        if saved:
            trainer.data.keep_reading_of(saved.manifest)
        self._comparison = Comparison(trainer, saved, ranks.first(lambda: saved_config.read(run)))
        self.facts = self._comparison.facts
        self.facts |= {"release": __version__, "reading_version": trainer.data.reading_version}
        self._comparison.lora_init()
        self._comparison.origin()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """A changed run is refused before anything is encoded, but for the class images, which must be made first."""
        module = self.trainer.module
        data = self.trainer.data
        ranks = self.trainer.parallel.ranks
        saved = module.spec.resumes
        first_step = saved.step if saved else 0
        if not saved:
            self.trainer.evaluation().samples.check_placeholders()
        module.preparation.settle_length(data)
        module.preparation.plan_memory(data)
        self._compare(saved)
        module.preparation.spread(data)
        for line in summary.lines(self.trainer, first_step):
            log.info(line)
        if not saved:  # A run that goes on keeps its files until the new config is known to fit it.
            self._comparison.base()  # After the summary, since it may download the base.
            fork.say_changes(self.trainer, self.facts["base"])
            ranks.first(self._take_over)
        module.preparation.encode_steps(data, first_step)
        self._comparison.all_class_images()
        data.say_repeated_faults(f"To start from these weights, add {places.fork_flags(self.trainer.run)}.")
        if saved:
            ranks.first(self._take_over)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = self.trainer.module
        data = self.trainer.data
        strategy = self.trainer.parallel
        steps_per_epoch = data.steps_for_epochs(1)
        internals.set_max_epochs(trainer, math.ceil(trainer.max_steps / steps_per_epoch))  # Bars show it.
        saved = module.spec.resumes
        if saved:
            state.restore(saved, module.network, strategy)
            internals.set_global_step(trainer, saved.step)
            internals.set_place_in_epochs(trainer, saved.step, steps_per_epoch)
            module.model.note_step(saved.step)
            self.trainer.spend(saved.manifest["seconds"])

        def rehearse() -> None:
            for images in data.load_step(trainer.global_step).to(module.device).micro_batches:
                module.runner().bare_pass(images)

        strategy.start(rehearse)
        self.trainer.run.forget_downloads()
        self.trainer.spend({STARTING: time.time() - psutil.Process().create_time()})

    def _all_see_folder(self) -> bool:
        run = self.trainer.run
        ranks = self.trainer.parallel.ranks
        if self.trainer.num_nodes == 1 or run.is_remote:
            return True
        name = ranks.first(lambda: storage.temporary_name("seen"))
        ranks.first(lambda: run.write(name, b""))
        seen = all(ranks.share(name in run.names()))
        ranks.first(lambda: run.remove(name))
        if not seen:
            log.warning(f"Not every node sees {run.name}. To resume, they must: use a shared folder or a bucket.")
        return seen

    def _compare(self, saved: Checkpoint | None) -> None:
        comparison = self._comparison
        run = self.trainer.run
        ranks = self.trainer.parallel.ranks
        report = ranks.first(lambda: side_files.read_report(run) if run.exists(MODEL) else {})
        comparison.keys()
        comparison.instance_images()
        if saved:
            comparison.base()
            comparison.given_class_images()
            comparison.settle_differences()
        self._check_finished(saved, report)
        # The LoRAs of earlier steps are not written again.
        replaced = [pattern for pattern in places.model_patterns(self.trainer) if pattern.startswith(MODEL)]
        ranks.first(lambda: run.refuse(run.foreign(replaced, changed_too=True)))
        comparison.adjustments(report.get("steps"))
        if saved:
            self._go_on_from(saved)

    def _what_stopped(self, report: dict[str, Any]) -> str | None:
        """Gives the setting that ended the run early, if it is as it was."""
        patience = self.trainer.settings.validation.patience
        if patience and report.get("stopped_by_patience") == patience:
            return "validation.patience"
        return "EarlyStopping's patience" if report.get(STOPPED_BY) in monitors.stopping_rules(self.trainer) else None

    def _check_finished(self, saved: Checkpoint | None, report: dict[str, Any]) -> None:
        run = self.trainer.run
        ranks = self.trainer.parallel.ranks
        comparison = self._comparison
        done = report.get("steps")
        if not done:
            return
        limit = "trainer.max_steps" if done >= self.trainer.max_steps else self._what_stopped(report)
        if not saved:
            comparison.base()
            if not limit or not ranks.first(comparison.is_same_job):
                raise comparison.refusal(f"{run.name} holds a model of step {done}, but its checkpoints folder is gone")
        elif not limit or done < saved.step:
            return
        elif done == saved.step and not ranks.first(lambda: side_files.are_whole(run)):
            log.info(f"The run in {run.name} is finished, but some of its files are damaged. They are made again.")
            return
        raise AlreadyFinished(f"The run in {run.name} is already finished, at step {done}. Raise {limit} to train on.")

    def _go_on_from(self, saved: Checkpoint) -> None:
        strategy = self.trainer.parallel
        run = self.trainer.run
        if not all(strategy.ranks.share(saved.step in checkpoint.steps(run))):
            raise UserError(f"Not every node sees the checkpoints in {run.name}. Copy the folder to each node.")
        if strategy.sync.mode == "auto" and saved.manifest["sync_was_auto"]:
            strategy.sync = Sync(**saved.manifest["sync"])
            log.info(f"sync: auto keeps its choice, {strategy.sync}.")
        if state.is_merged(saved, strategy):
            log.info(f"The ranks' own states of sync: {saved.manifest['sync']['mode']} are merged into their mean.")

    def _take_over(self) -> None:
        """Clears what belongs to no step that was saved, and saves the config."""
        run = self.trainer.run
        comparison = self._comparison
        run.adopt()
        if run.config_name != CONFIG:
            log.info(f"{run.name}/{CONFIG} is yours, so the run's config is saved as {run.config_name}.")
        side_files.keep_what_is_not_ours(run)
        if comparison.saved:
            side_files.drop_grids_after(run, comparison.saved.step)
        else:
            side_files.clear_dead_run(run, comparison.is_same_job())
        self._open_keys = [f"model.{key}" for key in self.trainer.module.spec.keys_to_plan if key in LOSSY_KEYS]
        self._save_config()

    def _save_config(self) -> None:
        values = saved_config.updated(self._comparison.config_to_save(), dict.fromkeys(self._open_keys, AUTO))
        self.trainer.run.write_config(saved_config.as_yaml(values), self._comparison.inputs_digest())

    def bind_choices(self) -> None:
        """Call on the first rank, as a checkpoint is saved."""
        if self._open_keys:
            self._open_keys = []
            self._save_config()
