"""A trained model that a command opens: a run's checkpoint, or another trainer's pipeline or LoRA."""

import argparse
import logging
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_dreambooth import storage, trained
from lit_dreambooth.cli import unused
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.run import CHECKPOINTS, CONFIG, Run, checkpoint, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings.model import ADAPTER_DEFAULTS
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.loras.existing import find_files
from lit_dreambooth.weights.source import read_weights

log = logging.getLogger(__name__)

ALONE = [f"--{key}={value}" for key, value in unused.ALONE.items()]
PARTS_OF_A_BASE = (
    *("model.base_config", "model.vae", "model.text_encoders", "model.prediction_type"),
    *("samples.base", "samples.base_config"),
)
NO_ADAPTER = {**ADAPTER_DEFAULTS, "lora_rank": None}
DEEPEST_LORA = 4
"""loras/STEP/kohya/lora.safetensors lies so deep in its run."""


def is_model(location: str) -> bool:
    """Says whether a LoRA, a single file or a pipeline lies there."""
    return bool(find_files(location)) or Path(shipped.resolve(location), "model_index.json").is_file()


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
    prompts: Sequence[str] = ()
    """It was trained with these, as far as that is known."""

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


def _parse_over(values: saved_config.Values, rest: Sequence[str], command: str) -> DreamBoothCLI:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, CONFIG)
        storage.write_atomic(path, saved_config.as_yaml(values))
        return DreamBoothCLI([f"--config={path}", *rest, *ALONE], command)


def _checkpoint_around(location: str) -> Checkpoint | None:
    """Gives the newest checkpoint of the run in whose model/ or loras/ that file or folder lies."""
    for folder in Path(location).absolute().parents[:DEEPEST_LORA]:
        if (folder / CHECKPOINTS).is_dir():
            return next(checkpoint.readable(Run(str(folder))), None)
    return None


def _open_foreign(own: argparse.Namespace, rest: Sequence[str], command: str) -> Opened:
    if own.ema or own.checkpoint != "last":
        raise UserError(f"{Run(own.run).name} is no run, so it has no checkpoints. Leave out --checkpoint and --ema.")
    flags = _foreign_flags(own.run)
    is_lora = flags[0].startswith("--model.lora_init")
    base = getattr(own, "base", None)
    if base and not is_lora:
        raise UserError(f"--base is for a LoRA, and {own.run} is none. Give a LoRA's file or folder, or a run.")
    around = _checkpoint_around(own.run) if is_lora else None
    if around:
        values = saved_config.updated(
            trained.config_of(around), {f"model.{key}": value for key, value in NO_ADAPTER.items()}
        )
        parsed = _parse_over(values, [*_base_flags(base), *rest, *flags], command)
    else:
        values = {}
        parsed = DreamBoothCLI([*_base_flags(base), *rest, *flags, *ALONE], command)
    unused.check(parsed, rest, saved_config.updated(values, {"model.train_text_encoder": True}) if is_lora else values)
    if is_lora and command == "generate" and not any(one.key == "model.base" for one in parsed.reader.settings):
        raise UserError(f"{own.run} is a LoRA. Name the model to sample it on, as in --base OWNER/NAME.")
    trainer = parsed.build(joins_cluster=False)
    model = trainer.module
    if model.lora and model.lora.existing:
        model.train_text_encoder = any(layer.component != model.family.denoiser for layer in model.lora.existing.keys)
    return Opened(trainer, {}, prompts=around.manifest["prompts"] if around else [])


def _base_flags(base: str | None) -> list[str]:
    """Another base brings its own parts."""
    return [*(f"--{key}=null" for key in PARTS_OF_A_BASE), f"--model.base={base}"] if base else []


def open_model(own: argparse.Namespace, rest: Sequence[str], command: str, foreign: bool = False) -> Opened:
    """`own` holds the flags of `add_run_flags`, and perhaps `base`. `rest` overrides the run's config."""
    base = getattr(own, "base", None)
    if base and any(word.partition("=")[0] == "--model.base" for word in rest):
        raise UserError(
            "--base and --model.base both name the model. Keep --base to try another, or --model.base if it has moved."
        )
    run = Run(own.run)
    if foreign and not run.is_run:
        return _open_foreign(own, rest, command)
    saved, weights = trained.open_checkpoint(run, own.checkpoint, own.ema)
    values = trained.config_of(saved)
    parsed = _parse_over(values, [*_base_flags(base), *rest], command)
    unused.check(parsed, rest, values)
    trainer = parsed.build(joins_cluster=False)
    trainer.run = run
    trainer.data.keep_reading_of(saved.manifest)
    trainer.earlier_warnings = saved.manifest.get("warnings", [])
    trained.match_checkpoint(trainer.module, saved, is_other_base=bool(base))
    log.info(f"Using step {saved.step:,} of {run.name}.")
    return Opened(trainer, weights, saved, saved.manifest["prompts"])
