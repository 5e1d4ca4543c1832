"""`load_run`: a run's trained model, opened to be used. It needs no Trainer."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import torch
from PIL.Image import Image

from lit_dreambooth.clusters import hardware
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.process import gpu
from lit_dreambooth.quality.history import History
from lit_dreambooth.run import Run, checkpoint, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings, Settings
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

WITHOUT_CLASSES = {"optimizer": "adamw", "optimizer_args": None, "lr_schedule": "constant", "lr_schedule_args": None}
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "tpu", "xla")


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
            return saved, saved.section(section)
        except (ValueError, FileNotFoundError) as error:
            if step in checkpoint.steps(run):
                raise UserError(
                    f"The checkpoint of step {step} is damaged ({error}). Choose another with --checkpoint."
                ) from None


def open_checkpoint(run: Run, which: str, ema: bool) -> tuple[Checkpoint, dict[str, Lazy]]:
    """Gives the checkpoint that is called best, last or by its step, and its weights or their moving average."""
    if not run.is_run:
        raise UserError(f"{run.name} is no run: it has no checkpoints. Give the output_dir of a `fit`.")
    saved, weights = _pin(run, which, "ema" if ema else "weights")
    if not weights:
        raise UserError(f"{run.name} kept no moving average. Leave out --ema, or train with model.ema_decay.")
    return saved, weights


def _only(values: Any, names: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names} if isinstance(values, dict) else {}


def config_of(saved: Checkpoint) -> saved_config.Values:
    """Gives the run's config. The checkpoint says what was trained, whatever has since been written into the file.

    A run may come from someone else, so only the package's own keys are kept, and none that names a class to import.
    """
    run = saved.run
    values = saved_config.read(run)
    if values is None:
        raise UserError(f"{run.name}/{run.config_name} is missing or damaged. Its `fit` command makes it again.")
    trained_with = {key: value for key, value in saved.manifest["config"].items() if "[" not in key}
    values = saved_config.updated(values, saved_config.corrections(values, run) | trained_with)
    kept = _only(values, ["seed_everything", *(one.name for one in fields(Settings))])
    for one in fields(Settings):
        if is_dataclass(one.type):
            kept[one.name] = _only(values.get(one.name), [inner.name for inner in fields(one.type)])
    kept["trainer"] = _only(values["trainer"], ["max_steps"])
    if values["trainer"].get("accelerator") in ACCELERATORS:
        kept["trainer"]["accelerator"] = values["trainer"]["accelerator"]
    kept["model"] = _only(values["model"], DreamBooth.parameters_of_keys()) | WITHOUT_CLASSES
    kept["data"] = _only(values["data"], DreamBoothDataModule.parameters_of_keys())
    return kept


def match_checkpoint(model: DreamBooth, saved: Checkpoint) -> None:
    """Gives the module the checkpoint's LoRA layers, and refuses another base than the checkpoint's."""
    if model.lora_init or saved_config.began_from_lora(saved):
        model.take_up_lora(saved)
    if model.family.source.digest(*model.family.models) != saved.manifest["base"]:
        raise UserError(
            f"{model.base} is not the base that {saved.run.name} was trained on. Give that as --model.base."
        )


@dataclass
class TrainedRun:
    """One checkpoint of a run. Its network loads with the first image."""

    model: DreamBooth
    weights: Mapping[str, Lazy] = field(repr=False)
    step: int
    samples: SampleSettings
    """The run's own sampling settings, which are the defaults here."""

    def generate(self, prompt: str | Sequence[str], **options: Any) -> list[Image]:
        """Samples images. It takes the options of `DreamBooth.generate`."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not hasattr(self.model, "network"):
            self.model.load_for_sampling(self.weights, [*prompts, options.get("negative_prompt", "")], self.samples)
        defaults: dict[str, Any] = {"steps": self.samples.steps, "guidance_scale": self.samples.guidance_scale}
        given = {name: value for name, value in options.items() if value is not None}
        return self.model.generate(prompts, **(defaults | given))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes into that folder what the run's model/ would hold at this checkpoint."""
        self.model.write(os.fspath(path), self.weights)


def _device(asked: str | torch.device | None, was_on_cpu: bool) -> torch.device:
    if asked is not None:
        return torch.device(asked)
    if gpu.backend().is_available():
        return gpu.visible()[0]
    if not was_on_cpu:
        log.warning(f"No GPU was found ({hardware.no_gpu_reason()}), so the run samples on the CPU, which is slow.")
    return torch.device("cpu")


def load_run(
    path: str | os.PathLike[str],
    checkpoint: str | int = "last",
    ema: bool = False,
    device: str | torch.device | None = None,
    **model_keys: Any,
) -> TrainedRun:
    """Opens a run, which may still be training. No code that the run names is imported.

    Args:
        path: This is the run's folder or bucket.
        checkpoint: This is best, last, or a step.
        ema: The moving average of the weights is taken.
        device: Images are sampled on this device. None takes a GPU if there is one.
        model_keys: These replace the run's own, as `base` does for a base that has moved.
    """
    saved, weights = open_checkpoint(Run(os.fspath(path), "path"), str(checkpoint), ema)
    config = config_of(saved)
    model = DreamBooth(**(config["model"] | model_keys))
    model.check_ranges()
    match_checkpoint(model, saved)
    place = _device(device, was_on_cpu=config["trainer"].get("accelerator") == "cpu")
    model.stand_alone(place, hardware.precision(None, place), Card.of(model.base, saved), config["seed_everything"])
    return TrainedRun(model, weights, saved.step, SampleSettings(**config["samples"]))
