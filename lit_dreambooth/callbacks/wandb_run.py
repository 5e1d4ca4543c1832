"""One W&B run for the job, however many ranks and restarts it has."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from PIL.Image import Image

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.errors import Stopped, UserError
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.memory_plan import LOSSY_KEYS
from lit_dreambooth.run import MODEL
from lit_dreambooth.run.names import WANDB_ID

log = logging.getLogger(__name__)

RUN_ID = WANDB_ID


@contextmanager
def _only_warning(task: str) -> Iterator[None]:
    """A fault of the service must not end the training."""
    try:
        yield
    except Exception as error:
        log.warning(f"W&B did not {task} ({type(error).__name__}). The run's own folder has everything.")


class WandbRun(RunCallback):
    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self._run: Any = None

    def before_setup(self) -> None:
        """Lightning's callbacks that write to a logger refuse to start on a rank that has none."""
        if self.trainer.settings.uses_wandb and not self.trainer.loggers:
            self.trainer.loggers = [DummyLogger()]

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.trainer.settings.uses_wandb:
            self.trainer.parallel.ranks.first(self._start)

    def _start(self) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        trainer = self.trainer
        folder = self.trainer.run
        asked = self.trainer.settings.wandb
        name = (folder.read(RUN_ID) or b"").decode() or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        folder.write(RUN_ID, name.encode())
        config = yaml.safe_load(folder.read(folder.config_name) or b"")
        config["model"] |= {key: getattr(trainer.module.spec.memory_plan, key) for key in LOSSY_KEYS}
        if trainer.settings.validation.every:
            config["encoders"] = trainer.evaluation().scorer.encoder_names
        try:
            self._run = wandb.init(
                id=name,
                resume="allow",
                project=asked.project,
                entity=asked.entity,
                name=asked.name,
                tags=asked.tags or None,
                mode="offline" if asked.offline else None,
                dir=None if folder.is_remote else folder.root,
                # W&B's facts about the machine hold the command line, which can hold a secret in any form.
                settings=wandb.Settings(quiet=True, console="off", x_disable_meta=True),
            )
        except wandb.Error as error:
            raise UserError(
                f"W&B did not start ({error}). Run `wandb login` or set WANDB_API_KEY, or set wandb.offline to true."
            ) from error
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric="trainer/global_step")
        trainer.loggers.append(WandbLogger(experiment=self._run))
        trainer.image_readers.append(self._show)

    def _show(self, kind: str, step: int, images: Mapping[str, Sequence[Image]]) -> None:
        import wandb

        rows = [[step, prompt, wandb.Image(image)] for prompt, theirs in images.items() for image in theirs]
        with _only_warning("take the images"):
            self._run.log({kind: wandb.Table(["step", "prompt", "image"], rows), "trainer/global_step": step})

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._run and self.trainer.settings.wandb.log_model:
            with _only_warning("take the model"):
                self._log_model()
        self._finish(0)

    def _log_model(self) -> None:
        import wandb
        from wandb.sdk.artifacts.artifact_manifest_entry import ArtifactManifestEntry

        artifact = wandb.Artifact(f"model-{self._run.id}", "model")
        folder = self.trainer.run
        if folder.is_remote:
            # `add_reference` would make this same entry, after starting a client of its own for the bucket. That needs
            # more packages, and knows neither our credentials nor our endpoint.
            url = f"{folder.name}/{MODEL}"
            artifact.manifest.add_entry(ArtifactManifestEntry(path=MODEL, ref=url, digest=url))
        else:
            artifact.add_dir(str(folder.local(MODEL)), skip_cache=True, policy="immutable")
        self._run.log_artifact(artifact)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(75 if isinstance(exception, Stopped) else 1)  # A sweep counts 0 as a finished trial.

    def _finish(self, status: int) -> None:
        run, self._run = self._run, None
        if run:
            with _only_warning("finish"):
                run.finish(status)
