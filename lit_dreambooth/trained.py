"""`load_run`: a run's trained model, opened to be used. It needs no Trainer."""

import logging
import math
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
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model import writing
from lit_dreambooth.model.model import Model
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.planning import choosing
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.quality.choosing import open_checkpoint
from lit_dreambooth.quality.edits import Edit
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


def _check_other_base(model: Model, saved: Checkpoint) -> None:
    if not model.spec.lora:
        raise UserError(f"{saved.run.name} trained all weights, so it has nothing to put on another base.")
    shapes = {name: tuple(weight.shape) for name, weight in model.empty_network(torch.float32).trained().items()}
    for name, weight in saved.section("weights").items():
        if shapes.get(name) != tuple(weight.shape):
            raise UserError(
                f"{model.keys.base} ({model.family.name}) has no place for the run's {name}. Use a model of the family "
                "and the size that the run was trained on."
            )


def match_checkpoint(model: Model, saved: Checkpoint, is_other_base: bool = False) -> None:
    """Gives the module the checkpoint's LoRA layers. It refuses another base unless that is meant, and they fit it."""
    if not is_other_base:
        model.keep_model_of(saved.manifest)
    if model.keys.lora_init or is_other_base or saved_config.began_from_lora(saved):
        model.spec.take_up_lora(saved)
    else:
        model.spec.keep_layers(saved.manifest["config"], saved.section("weights"))
    if is_other_base:
        _check_other_base(model, saved)
    elif model.family.source.digest(*model.family.models) != saved.manifest["base"]:
        raise UserError(
            f"{model.keys.base} is not the base that {saved.run.name} was trained on. Give that as --model.base. "
            "To try a LoRA on another base, give `generate` that one as --base."
        )


@dataclass
class TrainedRun:
    """A trained model: one checkpoint of a run, or another trainer's file. Its network loads with the first image."""

    module: DreamBooth
    weights: Mapping[str, Lazy] = field(repr=False)
    """These take the place of the base's, or of the LoRA's first ones."""
    settings: Settings
    """Its `samples` are the defaults here."""
    saved: Checkpoint | None

    @property
    def model(self) -> Model:
        return self.module.model

    @property
    def step(self) -> int:
        return self.model.card.step

    def load(
        self, prompts: Sequence[str], weights: Mapping[str, Lazy] | None = None, edits: Mapping[str, Edit] | None = None
    ) -> None:
        """Puts the network on the device, ready to sample those prompts, which may name `edits`."""
        edits = edits or {}
        sizing = Sizing(self.model, self.model.data or DreamBoothDataModule(), self.settings)
        shapes = [edit.shape[1:] for edit in edits.values()]
        sizing.given_references = max(shapes, key=lambda sizes: sum(map(math.prod, sizes)), default=())
        choosing.plan_sampling(sizing)
        self.module.sampling.load(self.weights if weights is None else weights, prompts, self.settings.samples, edits)

    def generate(self, prompt: str | Sequence[str], **options: Any) -> list[Image]:
        """Samples images. It takes the options of `DreamBooth.generate`."""
        sampling = self.module.sampling
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not hasattr(self.model, "network"):
            filled = sampling.with_subject([*prompts, options.get("negative_prompt", "")])
            self.load(filled, edits=sampling.edits_of(filled, options.get("references") or (), options.get("size")))
        defaults = {name: getattr(self.settings.samples, name) for name in ("steps", "guidance_scale", "sampler")}
        given = {name: value for name, value in options.items() if value is not None}
        return sampling.generate(prompts, **(defaults | given))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes into that folder what the run's model/ would hold at this checkpoint."""
        writing.write(self.model, os.fspath(path), self.weights)


def precision_for(family: Family, device: torch.device) -> str:
    """Gives the usual precision of that device, unless the family would overflow in it."""
    usual = hardware.precision(None, device)
    return "32-true" if family.overflows_fp16 and usual == "16-mixed" else usual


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
    module = DreamBooth(**(config["model"] | model_keys))
    module.check_ranges()
    match_checkpoint(module.model, saved)
    place = _device(device, was_on_cpu=config["trainer"].get("accelerator") == "cpu")
    card = Card.of(module.base, saved)
    module.model.stand_alone(place, precision_for(module.family, place), config["seed_everything"], card)
    return TrainedRun(module, weights, Settings(samples=SampleSettings(**config["samples"])), saved)
