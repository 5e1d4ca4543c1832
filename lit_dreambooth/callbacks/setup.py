"""Takes the run's folder, decides where to go on from, and gets the data ready."""

import logging
import time
from typing import Any

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth import __version__, storage
from lit_dreambooth.callbacks import side_files
from lit_dreambooth.callbacks.comparison import Comparison
from lit_dreambooth.data.contract import Layout
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import Job
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.cost import Sync
from lit_dreambooth.portable import saved_config
from lit_dreambooth.run import CONFIG, MODEL, checkpoint
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.training import state

log = logging.getLogger(__name__)


class AlreadyFinished(Exception):
    pass


def _count(number: int) -> str:
    return f"{number / 1e6:,.1f} M" if number >= 100_000 else f"{number:,}"


class Setup(Callback):
    def __init__(self, job: Job) -> None:
        self.job = job
        self.facts: dict[str, Any] = {}
        """What a checkpoint says of the run that wrote it."""
        self.folder_is_shared = True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        job, ranks = self.job, self.job.strategy.ranks
        ranks.first(job.run.lock)
        self.folder_is_shared = self._all_see_folder()
        manifest = ranks.first(lambda: (found := checkpoint.newest(job.run)) and found.manifest)
        saved = job.model.resumes = Checkpoint(job.run, manifest) if manifest else None
        first_step = saved.step if saved else 0

        report = ranks.first(lambda: side_files.read_report(job.run) if job.run.exists(MODEL) else {})
        comparison = Comparison(job, saved, ranks.first(lambda: saved_config.read(job.run)))
        self.facts = comparison.facts
        self.facts["release"] = __version__
        if saved:
            job.data.keep_reading_of(saved.manifest)
        self.facts["reading_version"] = job.data.reading_version

        comparison.lora_init()
        job.index(ranks)
        comparison.keys()
        comparison.instance_images()
        if saved:
            comparison.base()
            comparison.given_class_images()
        self._check_finished(saved, report, comparison)
        ranks.first(lambda: job.run.refuse(job.run.foreign(self._replaced_models(), changed_too=True)))
        comparison.adjustments(report.get("steps"))
        if saved:
            self._go_on_from(saved)
        self._choose_pass_size()
        self._summarise(first_step)
        if not saved:  # A run that goes on keeps its files until the new config is known to fit it.
            comparison.base()  # After the summary, since it may download the base.
            ranks.first(lambda: self._take_over(comparison))

        frozen = job.model.frozen
        frozen.device = job.strategy.root_device
        job.data.prepare(base=frozen, ranks=ranks, first_step=first_step, last_step=max(first_step, trainer.max_steps))
        job.embed_prompts(job.prompts_to_paint())
        job.release_frozen()
        comparison.all_class_images()
        if saved:
            ranks.first(lambda: self._take_over(comparison))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        job = self.job
        if saved := job.model.resumes:
            state.restore(saved, job.model.network, job.strategy)
            internals.set_global_step(trainer, saved.step)
        job.strategy.start(lambda: job.model.rehearse(job.data.load_step(trainer.global_step).to(pl_module.device)))
        job.run.forget_downloads()
        job.spend(saved.manifest["seconds"] if saved else {})
        job.seconds["Starting, class images and caching"] += time.time() - psutil.Process().create_time()

    def _all_see_folder(self) -> bool:
        run, ranks = self.job.run, self.job.strategy.ranks
        if self.job.trainer.num_nodes == 1 or run.is_remote:
            return True
        name = ranks.first(lambda: storage.temporary_name("seen"))
        ranks.first(lambda: run.write(name, b""))
        seen = all(ranks.share(name in run.names()))
        ranks.first(lambda: run.remove(name))
        if not seen:
            log.warning(f"Not every node sees {run.name}. To resume, they must: use a shared folder or a bucket.")
        return seen

    def _check_finished(self, saved: Checkpoint | None, report: dict[str, Any], comparison: Comparison) -> None:
        run = self.job.run
        done = report.get("steps")
        if not done:
            return
        wanted = self.job.trainer.max_steps
        patience = self.job.settings.validation.patience
        is_stale = patience and report.get("stopped_by_patience") == patience
        has_steps_left = done < wanted and not is_stale
        if not saved:
            comparison.base()
            if has_steps_left or not self.job.strategy.ranks.first(comparison.is_same_job):
                raise comparison.refusal(f"{run.name} holds a model of step {done}, but its checkpoints folder is gone")
        elif has_steps_left or done < saved.step:
            return
        elif done == saved.step and not self.job.strategy.ranks.first(lambda: side_files.are_whole(run)):
            log.info(f"The run in {run.name} is finished, but some of its files are damaged. They are made again.")
            return
        key = "trainer.max_steps" if done >= wanted else "validation.patience"
        raise AlreadyFinished(f"The run in {run.name} is already finished, at step {done}. Raise {key} to train on.")

    def _replaced_models(self) -> list[str]:
        """The LoRAs of earlier steps are not written again."""
        return [pattern for pattern in self.job.model_patterns() if pattern.startswith(MODEL)]

    def _go_on_from(self, saved: Checkpoint) -> None:
        strategy, run = self.job.strategy, self.job.run
        if not all(strategy.ranks.share(saved.step in checkpoint.steps(run))):
            raise UserError(f"Not every node sees the checkpoints in {run.name}. Copy the folder to each node.")
        if strategy.sync.mode == "auto" and saved.manifest["sync_was_auto"]:
            strategy.sync = Sync(**saved.manifest["sync"])
            log.info(f"sync: auto keeps its choice, {strategy.sync}.")
        if state.is_merged(saved, strategy):
            log.info(f"The ranks' own states of sync: {saved.manifest['sync']['mode']} are merged into their mean.")

    def _choose_pass_size(self) -> None:
        job, strategy, ranks = self.job, self.job.strategy, self.job.strategy.ranks
        placement = job.sizing.placement()
        if job.data.micro_batch_size is None:
            size = placement.images
            if strategy.root_device.type == "xla":  # Each size is padded to and compiled, so a small one is best.
                size = 1
            elif size > 1:
                size = job.sizing.footprint().largest_pass(placement, min(ranks.share(job.sizing.device_memory)))
            job.choose("data", {"micro_batch_size": size})
        job.data.layout = Layout(
            strategy.dp_rank,
            strategy.dp_size,
            strategy.images_in_pass(job.config.data.micro_batch_size),
            strategy.equal_passes,
        )

    def _summarise(self, first_step: int) -> None:
        job, model, data = self.job, self.job.model, self.job.data
        trained = job.sizing.trained_weights
        method = f"a rank-{model.lora.rank} {'DoRA' if model.lora.dora else 'LoRA'} on" if model.lora else "all of"
        parts = " and ".join(dict.fromkeys(name.partition(".")[0] for name in job.sizing.trained_shapes))
        steps, batch = job.trainer.max_steps, data.global_batch_size
        epochs = steps * batch / data.images_per_epoch
        chosen = ", ".join(f"{key} {value}" for key, value in job.chosen.items() if "bucket" not in key)
        for line in [
            f"Model:    {model.base} ({model.family.name})",
            f"Trains:   {method} {parts}: {_count(trained)} weights, with {model.optimizer_choice.name}",
            f"Data:     {'; '.join(data.summary())}",
            f"Steps:    {steps:,} of {batch} instance{f' and {batch} class' * data.has_prior} image"
            f"{'s' * (batch > 1)}: {round(epochs, 1):g} epochs of {data.images_per_epoch:,} images",
            *([f"Chosen:   {chosen}"] if chosen else []),
            f"Output:   {job.run.name}" + f", resuming from step {first_step:,}" * (first_step > 0),
        ]:
            log.info(line)

    def _take_over(self, comparison: Comparison) -> None:
        """Clears what belongs to no step that was saved, and saves the config."""
        run = self.job.run
        run.adopt()
        if run.config_name != CONFIG:
            log.info(f"{run.name}/{CONFIG} is yours, so the run's config is saved as {run.config_name}.")
        side_files.keep_what_is_not_ours(run)
        if comparison.saved:
            side_files.drop_grids_after(run, comparison.saved.step)
        else:
            side_files.clear_dead_run(run, comparison.is_same_job())
        run.write_config(saved_config.as_yaml(saved_config.values_of(self.job)), comparison.inputs_digest())
