"""A trained model, opened to be used: a run's checkpoint, or another trainer's pipeline or LoRA."""

import argparse
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import yaml
from torch import nn

from lit_dreambooth import checkpoint, cli, storage
from lit_dreambooth.checkpoint import Checkpoint
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.components import fill
from lit_dreambooth.families.lora_files import DIFFUSERS_FILE
from lit_dreambooth.families.source import read_weights
from lit_dreambooth.job import Job
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import CONFIG, Run
from lit_dreambooth.tensorfile import Lazy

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


def _without_objects(config: bytes) -> bytes:
    """A run may come from someone else, so no class that its config names is imported."""
    try:
        values = yaml.safe_load(config)
        values["trainer"] = {key: values["trainer"][key] for key in ("accelerator", "max_steps")}
        values["model"] |= {"optimizer": "adamw", "optimizer_args": None}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"The run's {CONFIG} is damaged ({error!r}). Run its `fit` command again.") from None
    return yaml.safe_dump(values).encode()


def _foreign_flags(location: str) -> list[str]:
    path = Path(location)
    is_lora = (path / DIFFUSERS_FILE).is_file() or (
        path.is_file() and any("lora" in key for key in read_weights(path)[0])
    )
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
        config = None if Path(own.run).is_file() else run.read(CONFIG)
        if config is None or b"config_version" not in config:
            if not foreign:
                raise UserError(f"{run.name} is no run: it has no {CONFIG}. Give the output_dir of a `fit`.")
            if own.ema or own.checkpoint != "last":
                raise UserError(f"{run.name} is no run, so it has no checkpoints. Leave out --checkpoint and --ema.")
            return cls(cli.DreamBoothCLI([*rest, *_foreign_flags(own.run), *ALONE], command).job(alone=True), {})

        saved, weights = _pin(run, own.checkpoint, "ema" if own.ema else "weights")
        if not weights:
            raise UserError(f"{run.name} kept no moving average. Leave out --ema, or train with model.ema_decay.")
        with tempfile.TemporaryDirectory() as scratch:
            storage.write_atomic(path := Path(scratch, CONFIG), _without_objects(config))
            job = cli.DreamBoothCLI([f"--config={path}", *rest, *ALONE], command).job(alone=True)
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
        model, device, dtype = self.job.model, self.job.strategy.root_device, self.job.strategy.mixed.dtype
        model.frozen.device = device
        self.job.embed_prompts(prompts)
        self.job.release_frozen()
        network = nn.Module.to(model.empty_network(dtype).requires_grad_(False), dtype)
        fill(network, network.prepare(network.initial_weights(model.seed) | dict(self.weights), device), device)
        model.network = network.to(device)
        self.job.choose_sampling()
        return self.job
