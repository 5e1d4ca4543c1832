"""A trained model, opened to be used: a run's checkpoint, or another trainer's pipeline or LoRA."""

import argparse
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_dreambooth import cli, storage
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.existing_lora import find_files
from lit_dreambooth.families.source import read_weights
from lit_dreambooth.job import Job
from lit_dreambooth.portable import saved_config
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import CONFIG, Run, checkpoint
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

ALONE = ["--trainer.devices=1", "--trainer.num_nodes=1", "--trainer.strategy=auto"]


def add_flags(parser: argparse.ArgumentParser, run_help: str = "a run's folder") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument("--checkpoint", default="last", metavar="best|last|STEP", help="default: last")
    parser.add_argument("--ema", action="store_true", help="take the moving average of the weights")


def _find(run: Run, which: str) -> int:
    steps = checkpoint.steps(run)
    if not steps:
        raise UserError(f"{run.name} has no checkpoint yet. Wait for one, or lower checkpoint_every.")
    if which == "last":
        return steps[-1]
    if which == "best":
        history = History.read(run)
        history.steps = {step: values for step, values in history.steps.items() if step in steps}
        if history.best is None:
            raise UserError(
                f"{run.name} has no scored checkpoint. Train with validation.every, or use --checkpoint last."
            )
        return history.best
    if not which.isdigit() or int(which) not in steps:
        raise UserError(f"{run.name} has no checkpoint {which}. Choose from best, last, {', '.join(map(str, steps))}.")
    return int(which)


def _pin(run: Run, which: str, section: str) -> tuple[Checkpoint, dict[str, Lazy]]:
    """The files stay open, since a live run may prune them at any moment."""
    while True:
        step = _find(run, which)
        try:
            saved = Checkpoint.open(run, step)
            saved.verify(section)
            return saved, saved.section(section, pinned=True)
        except (ValueError, FileNotFoundError) as error:
            if step in checkpoint.steps(run):
                raise UserError(
                    f"The checkpoint of step {step} is damaged ({error}). Choose another with --checkpoint."
                ) from None


def _config_of(saved: Checkpoint) -> bytes:
    """The checkpoint says what was trained, whatever has since been written into the config.

    A run may come from someone else, so no class that its config names is imported.
    """
    run = saved.run
    values = saved_config.read(run)
    if values is None:
        raise UserError(f"{run.name}/{run.config_name} is missing or damaged. Its `fit` command makes it again.")
    trained_with = {key: value for key, value in saved.manifest["config"].items() if "[" not in key}
    values = saved_config.updated(values, saved_config.corrections(values, run) | trained_with)
    values["trainer"] = {key: value for key, value in values["trainer"].items() if key in ("accelerator", "max_steps")}
    values["model"] |= {"optimizer": "adamw", "optimizer_args": None}
    return saved_config.as_yaml(values)


def _foreign_flags(location: str) -> list[str]:
    path = Path(location)
    if path.is_file():
        is_lora = any(mark in key for key in read_weights(path)[0] for mark in ("lora", "lokr_", "hada_"))
    else:
        is_lora = bool(find_files(location))
    return (
        [f"--model.lora_init={location}", "--model.train_text_encoder=true"]
        if is_lora
        else [f"--model.base={location}"]
    )


@dataclass
class Trained:
    job: Job
    weights: Mapping[str, Lazy]
    """In place of the base's, or of the LoRA's first ones."""
    saved: Checkpoint | None = None

    @classmethod
    def open(cls, own: argparse.Namespace, rest: Sequence[str], command: str, foreign: bool = False) -> "Trained":
        """`own` holds the flags of `add_flags`, and `rest` overrides the run's config."""
        run = Run(own.run)
        if not run.is_run:
            if not foreign:
                raise UserError(f"{run.name} is no run: it has no checkpoints. Give the output_dir of a `fit`.")
            if own.ema or own.checkpoint != "last":
                raise UserError(f"{run.name} is no run, so it has no checkpoints. Leave out --checkpoint and --ema.")
            return cls(cli.DreamBoothCLI([*rest, *_foreign_flags(own.run), *ALONE], command).job(alone=True), {})

        saved, weights = _pin(run, own.checkpoint, "ema" if own.ema else "weights")
        if not weights:
            raise UserError(f"{run.name} kept no moving average. Leave out --ema, or train with model.ema_decay.")
        with tempfile.TemporaryDirectory() as scratch:
            storage.write_atomic(path := Path(scratch, CONFIG), _config_of(saved))
            job = cli.DreamBoothCLI([f"--config={path}", *rest, *ALONE], command).job(alone=True)
        job.run = run
        job.data.keep_reading_of(saved.manifest)
        if job.model.lora_init or saved_config.began_from_lora(saved):
            job.take_up_lora(saved)
        if job.model.family.source.digest(*job.model.family.models) != saved.manifest["base"]:
            raise UserError(
                f"{job.model.base} is not the base that {run.name} was trained on. Give that as --model.base."
            )
        log.info(f"Using step {saved.step:,} of {run.name}.")
        return cls(job, weights, saved)

    @property
    def card(self) -> Card:
        assert self.saved is not None
        return Card.of(self.job.model.base, self.saved)

    def load(self, prompts: Sequence[str]) -> Job:
        """Puts the network on the device, so that the job can paint those prompts."""
        self.job.model.frozen.device = self.job.strategy.root_device
        self.job.embed_prompts(prompts)
        self.job.release_frozen()
        self.job.model.network = self.job.load_network(self.weights)
        self.job.choose_sampling()
        return self.job
