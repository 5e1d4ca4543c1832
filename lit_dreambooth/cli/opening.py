"""A trained model that a command opens: a run's checkpoint, or another trainer's pipeline or LoRA."""

import argparse
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_dreambooth import storage, trained
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.existing_lora import find_files
from lit_dreambooth.families.source import read_weights
from lit_dreambooth.fitting.base import RunTrainer
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.run import CONFIG, Run, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

ALONE = ["--trainer.devices=1", "--trainer.num_nodes=1", "--trainer.strategy=auto"]


def add_flags(parser: argparse.ArgumentParser, run_help: str = "This is a run's folder.") -> None:
    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument(
        "--checkpoint", default="last", metavar="best|last|STEP", help="Use this checkpoint (default: last)."
    )
    parser.add_argument("--ema", action="store_true", help="Take the moving average of the weights.")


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
class Opened:
    trainer: RunTrainer
    """It holds the module, the data and the settings, and trains nothing."""
    weights: Mapping[str, Lazy]
    """These take the place of the base's, or of the LoRA's first ones."""
    saved: Checkpoint | None = None

    @property
    def model(self) -> DreamBooth:
        return self.trainer.module

    @property
    def card(self) -> Card:
        assert self.saved is not None
        return Card.of(self.model.base, self.saved)

    def load(self, prompts: Sequence[str]) -> None:
        """Puts the network on the device, so that the module can sample those prompts."""
        self.model.load_for_sampling(self.weights, prompts, self.trainer.settings.samples)


def open_model(own: argparse.Namespace, rest: Sequence[str], command: str, foreign: bool = False) -> Opened:
    """`own` holds the flags of `add_flags`, and `rest` overrides the run's config."""
    run = Run(own.run)
    if foreign and not run.is_run:
        if own.ema or own.checkpoint != "last":
            raise UserError(f"{run.name} is no run, so it has no checkpoints. Leave out --checkpoint and --ema.")
        parsed = DreamBoothCLI([*rest, *_foreign_flags(own.run), *ALONE], command)
        return Opened(parsed.build(joins_cluster=False), {})

    saved, weights = trained.open_checkpoint(run, own.checkpoint, own.ema)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, CONFIG)
        storage.write_atomic(path, saved_config.as_yaml(trained.config_of(saved)))
        parsed = DreamBoothCLI([f"--config={path}", *rest, *ALONE], command)
    trainer = parsed.build(joins_cluster=False)
    trainer.run = run
    trainer.data.keep_reading_of(saved.manifest)
    trained.match_checkpoint(trainer.module, saved)
    log.info(f"Using step {saved.step:,} of {run.name}.")
    return Opened(trainer, weights, saved)
