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
from lit_dreambooth.quality.choosing import open_checkpoint
from lit_dreambooth.run import Run, saved_config
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings, Settings
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

WITHOUT_CLASSES = {"optimizer": "adamw", "optimizer_args": None, "lr_schedule": "constant", "lr_schedule_args": None}
ACCELERATORS = ("auto", "cpu", "cuda", "gpu", "tpu", "xla")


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


def _check_other_base(model: DreamBooth, saved: Checkpoint) -> None:
    if not model.lora:
        raise UserError(f"{saved.run.name} trained all weights, so it has nothing to put on another base.")
    shapes = {name: tuple(weight.shape) for name, weight in model.empty_network(torch.float32).trained().items()}
    for name, weight in saved.section("weights").items():
        if shapes.get(name) != tuple(weight.shape):
            raise UserError(
                f"{model.base} ({model.family.name}) has no place for the run's {name}. Use a model of the family "
                "and the size that the run was trained on."
            )


def match_checkpoint(model: DreamBooth, saved: Checkpoint, is_other_base: bool = False) -> None:
    """Gives the module the checkpoint's LoRA layers. It refuses another base unless that is meant, and they fit it."""
    if model.lora_init or is_other_base or saved_config.began_from_lora(saved):
        model.take_up_lora(saved)
    else:
        model.keep_layers(saved.manifest["config"], saved.section("weights"))
    if is_other_base:
        _check_other_base(model, saved)
    elif model.family.source.digest(*model.family.models) != saved.manifest["base"]:
        raise UserError(
            f"{model.base} is not the base that {saved.run.name} was trained on. Give that as --model.base. "
            "To try a LoRA on another base, give `generate` that one as --base."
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
            wanted = self.model.with_subject([*prompts, options.get("negative_prompt", "")])
            self.model.load_for_sampling(self.weights, wanted, self.samples)
        defaults: dict[str, Any] = {
            name: getattr(self.samples, name) for name in ("steps", "guidance_scale", "sampler")
        }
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
