"""A trained model that a command opens: a run's checkpoint, or another trainer's pipeline or LoRA."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lit_dreambooth import trained
from lit_dreambooth.cli import unused
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.model.model import Model
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.run import CHECKPOINTS, Run, checkpoint, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings.model import ADAPTER_DEFAULTS
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import console
from lit_dreambooth.trained import TrainedRun
from lit_dreambooth.weights.loras.existing import find_files
from lit_dreambooth.weights.source import INDEX, MODULAR_INDEX, read_weights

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
    indexes = (Path(shipped.resolve(location), name) for name in (INDEX, MODULAR_INDEX))
    return bool(find_files(location)) or any(index.is_file() for index in indexes)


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
class Opened(TrainedRun):
    """What `load_run` gives, with the data's keys and the keys that were typed."""

    data: DreamBoothDataModule

    @property
    def run(self) -> Run:
        assert self.saved is not None
        return self.saved.run


def _opened(
    parsed: DreamBoothCLI, module: DreamBooth, weights: Mapping[str, Lazy], saved: Checkpoint | None, card: Card | None
) -> Opened:
    """Puts the model on one device, with no Trainer."""
    asked = parsed.config.trainer
    accelerator = hardware.accelerator(asked.accelerator)
    if accelerator == "tpu":
        device = hardware.tpu_strategy("auto", 1, 1).root_device
    else:
        device = hardware.devices(accelerator, 1)[0]
    precision = trained.precision_for(module.family, device)
    if asked.precision:
        precision = hardware.precision(asked.precision, device)
    hardware.set_tf32(precision)

    data = parsed.build_data()
    data.prior = module.prior
    if saved:
        data.keep_reading_of(saved.manifest)
    card = card or Card(module.base, [], 0, {})
    words = {"data.instance_prompt": data.instance_prompt, "data.trigger": data.trigger}
    card = replace(card, settings=card.settings | words) if parsed.command != "export" else card
    module.model.stand_alone(device, precision, parsed.config.seed_everything, card, data)
    return Opened(module, weights, parsed.build_settings(), saved, data)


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
    else:
        values = {}
    parsed = DreamBoothCLI([*_base_flags(base), *rest, *flags, *ALONE], command, values)
    unused.check(parsed, rest, saved_config.updated(values, {"model.train_text_encoder": True}) if is_lora else values)
    if is_lora and command == "generate" and not any(one.key == "model.base" for one in parsed.reader.settings):
        raise UserError(f"{own.run} is a LoRA. Name the model to sample it on, as in --base OWNER/NAME.")
    module = parsed.build_model()
    if (lora := module.spec.lora) and lora.existing:
        module.train_text_encoder = any(layer.component != module.family.denoiser for layer in lora.existing.keys)
    return _opened(parsed, module, {}, None, Card.of(module.base, around) if around else None)


def base_of_lora(location: str, base: str | None, rest: Sequence[str]) -> Model:
    """Gives the model that a LoRA's file is for: the one that is named, or else that of the run in which it lies."""
    around = _checkpoint_around(location)
    values = trained.config_of(around) if around else {}
    parsed = DreamBoothCLI([*_base_flags(base), *rest, *ALONE], "export", values)
    unused.check(parsed, rest, values)
    if not any(one.key == "model.base" for one in parsed.reader.settings):
        raise UserError(f"{location} is a LoRA, and another format needs its layers' names. Add --base MODEL.")
    return parsed.build_model().model


def _base_flags(base: str | None) -> list[str]:
    """Another base brings its own parts."""
    return [*(f"--{key}=null" for key in PARTS_OF_A_BASE), f"--model.base={base}"] if base else []


def open_model(own: argparse.Namespace, rest: Sequence[str], command: str, foreign: bool = False) -> Opened:
    """`own` holds the flags of `add_run_flags`, and perhaps `base`. `rest` overrides the run's config."""
    console.speak_up()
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
    parsed = DreamBoothCLI([*_base_flags(base), *rest, *ALONE], command, values)
    unused.check(parsed, rest, values)
    module = parsed.build_model()
    trained.match_checkpoint(module.model, saved, is_other_base=bool(base))
    log.info(f"Using step {saved.step:,} of {run.name}.")
    return _opened(parsed, module, weights, saved, Card.of(module.base, saved))
