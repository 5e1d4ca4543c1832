"""Takes the run's folder, decides where to go on from, and gets the data ready."""

import json
import logging
import secrets
import time
from typing import Any

import psutil
from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth import __version__, checkpoint, portable, storage
from lit_dreambooth.checkpoint import Checkpoint
from lit_dreambooth.data.contract import Layout
from lit_dreambooth.errors import UserError
from lit_dreambooth.job import Job
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.cost import Sync
from lit_dreambooth.run import CONFIG, MODEL, REPORT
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

        job.index(ranks)
        self.facts = {"release": __version__, "config": json.loads(json.dumps(job.identity()))}
        self._compare(saved, "config")
        self._note(saved, "instance_data", job.data.instances_fingerprint, "The instance images or captions differ")
        self._check_finished(saved)
        if saved:
            self._go_on_from(saved)
        self._choose_pass_size()
        self._summarise(first_step)

        family = job.model.family
        digests = ranks.each(lambda: family.source.digest(*family.models))
        if len(set(digests)) > 1:
            raise UserError("model.base is not the same model on every node. Copy the same files to each.")
        self._note(saved, "base", digests[0], "The weights of model.base differ")
        if not saved:  # A run that goes on keeps its config until the new one is known to fit it.
            ranks.first(self._write_config)

        frozen = job.model.frozen
        frozen.device = job.strategy.root_device
        job.data.prepare(base=frozen, ranks=ranks, first_step=first_step, last_step=max(first_step, trainer.max_steps))
        job.embed_prompts(job.prompts_to_paint())
        job.release_frozen()
        self.facts["data"] = job.data.fingerprint
        self._compare_class_images(saved)
        ranks.first(self._write_config)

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
        name = ranks.first(lambda: f".seen-{secrets.token_hex(6)}")
        ranks.first(lambda: run.write(name, b""))
        seen = all(ranks.share(name in run.names()))
        ranks.first(lambda: run.remove(name))
        if not seen:
            log.warning(f"Not every node sees {run.name}. To resume, they must: use a shared folder or a bucket.")
        return seen

    def _refuse(self, what: str) -> UserError:
        name = self.job.run.name
        return UserError(f"{what}. To go on with that run, put it back. For a new run, add --output_dir {name}-2.")

    def _compare(self, saved: Checkpoint | None, section: str) -> None:
        for key, then in saved.manifest[section].items() if saved else ():
            if (now := self.facts[section].get(key, then)) != then:
                now, then = json.dumps(now), json.dumps(then)
                raise self._refuse(f"{key} is {now}, but the run in {self.job.run.name} was trained with {then}")

    def _note(self, saved: Checkpoint | None, name: str, digest: str, difference: str) -> None:
        self.facts[name] = digest
        if saved and saved.manifest[name] != digest:
            raise self._refuse(f"{difference} from those that the run in {self.job.run.name} was trained with")

    def _compare_class_images(self, saved: Checkpoint | None) -> None:
        if saved and saved.manifest["data"] != self.facts["data"]:
            if self.job.data.class_data or not self.job.data.class_images_lacking:
                raise self._refuse(f"The class images differ from those that {self.job.run.name} was trained with")
            log.warning(
                "The class images were generated anew and differ a little, as they do on other hardware. "
                "Set data.class_data to keep them with the run."
            )

    def _check_finished(self, saved: Checkpoint | None) -> None:
        run, wanted = self.job.run, self.job.trainer.max_steps
        report = self.job.strategy.ranks.first(lambda: json.loads((run.exists(MODEL) and run.read(REPORT)) or "{}"))
        done = report.get("steps")
        patience = self.job.settings.validation.patience
        is_stale = patience and report.get("stopped_by_patience") == patience
        if done and (done >= wanted or is_stale) and done >= (saved.step if saved else 0):
            key = "trainer.max_steps" if done >= wanted else "validation.patience"
            raise AlreadyFinished(
                f"The run in {run.name} is already finished, at step {done}. Raise {key} to train on."
            )
        if done and not saved:
            raise self._refuse(f"{run.name} holds a model of step {done}, but its checkpoints folder is gone")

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
            strategy.team,
            strategy.teams,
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

    def _write_config(self) -> None:
        run = self.job.run
        if (users := run.read(CONFIG)) and b"config_version" not in users:
            run.write(f"{CONFIG}.orig", users)
        run.write(CONFIG, storage.redact(self.job.dump(portable.with_absolute_paths(self.job.config))).encode())
