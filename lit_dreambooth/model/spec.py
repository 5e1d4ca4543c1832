"""What follows from the `model` keys: the family, the adapter, the rates and the memory plan. It loads no weights."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.adapters.frozen_lora import FrozenLoras
from lit_dreambooth.adapters.lokr import Lokr
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.objectives import TimestepSettings
from lit_dreambooth.model import (
    sample_base,
)
from lit_dreambooth.model.memory_plan import AUTO, LOSSY_KEYS, MEMORY_KEYS, MemoryPlan
from lit_dreambooth.model.network import Network
from lit_dreambooth.optim.optimizers import UP_GROUP, OptimizerSpec
from lit_dreambooth.optim.schedules import ScheduleSpec
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.system import libraries
from lit_dreambooth.weights import outlines
from lit_dreambooth.weights.components import build_empty
from lit_dreambooth.weights.loras.existing import ExistingLora
from lit_dreambooth.weights.loras.layers import Layer
from lit_dreambooth.weights.opening import open_family

log = logging.getLogger(__name__)

LARGE_FROM_WEIGHTS = 10**9
"""A transformer of this size keeps a GPU busy, so its step is worth planning unasked."""


class Spec:
    may_outline = False
    """The model is only to be sized, so a recipe's base need not be downloaded."""

    def __init__(self, keys: ModelKeys) -> None:
        self.keys = keys
        self.resumes: Checkpoint | None = None
        """The run's checkpoint that training goes on from."""
        self.trained_with: Mapping[str, Any] = {}
        """The keys of the stored run that goes on. A null key keeps its value there, whatever the default is."""
        self._planned: MemoryPlan | None = None
        self._stored_layers: frozenset[Layer] = frozenset()
        self._sample_bases: dict[tuple[str, str | None], Family] = {}

    @cached_property
    def family(self) -> Family:
        libraries.import_bitsandbytes()
        return open_family(
            self.keys.base,
            self.keys.base_config,
            self.keys.prediction_type,
            self.keys.max_caption_tokens,
            self.keys.vae,
            self.keys.text_encoders,
            self.keys.clip_skip,
            self.may_outline,
        )

    def take_base_config(self, config: str) -> None:
        """Sets that key, as if it had been given. The other model has the same layers."""
        self.keys.base_config = config
        for saved in ("hparams", "_hparams_initial"):
            getattr(self.keys, saved, {})["base_config"] = config
        del self.family
        log.info(f"Taking {self.keys.base} for {self.family.name}. If it is another model, set model.base_config.")

    @property
    def timestep_settings(self) -> TimestepSettings:
        settings = TimestepSettings(**{name: getattr(self.keys, name) for name in TimestepSettings._fields})
        if self.keys.timestep_sampling:
            return settings
        usual = self.family.usual_timesteps
        if stored := self.trained_with.get("model.timestep_sampling"):
            sampling, shift = stored, self.trained_with.get("model.timestep_shift")
        elif (self.keys.logit_mean, self.keys.logit_std) != (usual.logit_mean, usual.logit_std):
            sampling, shift = "logit_normal", None
        else:
            sampling, shift = usual.timestep_sampling, usual.timestep_shift
        return settings._replace(timestep_sampling=sampling, timestep_shift=self.keys.timestep_shift or shift)

    @cached_property
    def optimizer_choice(self) -> OptimizerSpec:
        return OptimizerSpec(self.keys.optimizer, self.keys.optimizer_args)

    @property
    def schedule_choice(self) -> ScheduleSpec:
        return ScheduleSpec(self.keys)

    def _adapter_of(self, rank: int, dora: bool, **chosen: Any) -> Adapter:
        shared: dict[str, Any] = {
            "conv_rank": self.keys.lora_conv_rank,
            "conv_alpha": self.keys.lora_conv_alpha,
            **chosen,
        }
        shared["stored_layers"] = self._stored_layers
        if self.keys.adapter == "lokr":
            return Lokr(rank, self.keys.lora_alpha or rank, factor=self.keys.lokr_factor, **shared)
        shared |= {"dropout": self.keys.lora_dropout, "dora": self.keys.lora_dora or dora}
        return Lora(rank, self.keys.lora_alpha or rank, starts_uniform=self.keys.lora_start == "uniform", **shared)

    @cached_property
    def lora(self) -> Adapter | None:
        """The adapter that trains, of whichever kind, or None where all weights do."""
        existing = None
        if self.keys.lora_init:
            parts = (self.family.denoiser, *self.family.trainable_encoders)
            models = {name: build_empty(self.family, name) for name in parts}
            existing = ExistingLora(self.keys.lora_init, self.family, models)
        rank = self.keys.lora_rank or (existing.rank if existing else None)
        if rank is None:
            return None
        targets = tuple(self.keys.lora_targets) if self.keys.lora_targets else None
        return self._adapter_of(rank, bool(existing and existing.is_dora), targets=targets, existing=existing)

    @cached_property
    def frozen_loras(self) -> FrozenLoras | None:
        """Beside an outline they are left out, since they may need a download."""
        return (
            FrozenLoras(self.keys.frozen_lora, self.family) if self.keys.frozen_lora and not self.is_outline else None
        )

    @property
    def is_outline(self) -> bool:
        return isinstance(self.family.source, outlines.Outline)

    def sampled_family(self, samples: SampleSettings) -> Family:
        """Gives the model that those settings sample on."""
        if not samples.base:
            return self.family
        key = (samples.base, samples.base_config)
        if key not in self._sample_bases:
            self._sample_bases[key] = sample_base.open_sample_base(samples, self.keys, self.family, self.may_outline)
        return self._sample_bases[key]

    def take_up_lora(self, saved: Checkpoint) -> None:
        """Takes from a checkpoint what lora_init decided, so that the file is not opened again."""
        trained_with = saved.manifest["config"]
        if trained_with["model.lora_rank"]:
            layers = frozenset(Layer.of(name)[0] for name in saved.section("weights"))
            rank = self.keys.lora_rank or trained_with["model.lora_rank"]
            self.lora = self._adapter_of(rank, trained_with["model.lora_dora"], layers=layers)

    def keep_layers(self, trained_with: Mapping[str, Any], names: Iterable[str]) -> None:
        """Adapts the layers of a stored adapter's weights, where the keys leave them to the family's default."""
        if not trained_with["model.lora_rank"] or trained_with.get("model.lora_targets") != self.keys.lora_targets:
            return
        self._stored_layers = frozenset(Layer.of(name)[0] for name in names)
        if made := vars(self).get("lora"):
            self.lora = replace(made, stored_layers=self._stored_layers)

    @cached_property
    def is_large_transformer(self) -> bool:
        if self.family.denoiser == "unet":
            return False
        weights = build_empty(self.family, self.family.denoiser).parameters()
        return sum(weight.numel() for weight in weights) >= LARGE_FROM_WEIGHTS

    @cached_property
    def adapts_modulations(self) -> bool:
        """Says whether the adapter or a frozen LoRA changes what the modulations follow from."""
        network = Network(self.family, False, self.lora, torch.float32)
        frozen = self.frozen_loras.paths if self.frozen_loras else []
        adapted = [name.partition(".")[2] for name in network.trained()] + [f"{path}." for path in frozen]
        modulating = tuple(f"{path}." for path in network.modulating_paths())
        return any(name.startswith(modulating) for name in adapted)

    @property
    def _kept(self) -> dict[str, Any]:
        """The lossy keys of the run that goes on. One that is newer than the run has its plain value."""
        if self.resumes:
            names: Iterable[str] = LOSSY_KEYS
        else:  # Of a stock Trainer's checkpoint, the others are compared once they are chosen.
            names = ["quantized_matmul"] if self.trained_with else []
        return {key: self.trained_with.get(f"model.{key}", getattr(MemoryPlan(), key)) for key in names}

    @property
    def keys_to_plan(self) -> list[str]:
        """The memory keys that are `auto` and have a choice, but for those that a resumed run has settled."""
        keys = [key for key in MEMORY_KEYS if getattr(self.keys, key) == AUTO and key not in self._kept]
        closed = [] if self.is_large_transformer else ["modulations_ahead", "keep_attention"]
        if "quantize" not in keys or self.family.denoiser == "unet":
            closed.append("quantized_matmul")
        return [key for key in keys if key not in closed]

    @property
    def unplanned(self) -> MemoryPlan:
        """The memory keys, with their plain values in place of those that are still to be planned."""
        given = {key: getattr(self.keys, key) for key in MEMORY_KEYS}
        return MemoryPlan(**self._kept | {key: value for key, value in given.items() if value != AUTO})

    @property
    def memory_plan(self) -> MemoryPlan:
        """The memory keys' values in force."""
        chosen = {key: getattr(self._planned, key) for key in self.keys_to_plan} if self._planned else {}
        return replace(self.unplanned, **chosen)

    def follow(self, plan: MemoryPlan) -> None:
        """Takes that plan's values for the keys that are `auto`."""
        self._planned = plan

    def locations(self) -> list[tuple[str, str]]:
        """Gives each key that names a model to read, with that name."""
        names = ("base", "base_config", "vae", "lora_init")
        found = [(f"model.{name}", getattr(self.keys, name)) for name in names if getattr(self.keys, name)]
        lists = ("text_encoders", "frozen_lora")
        return found + [(f"model.{name}", location) for name in lists for location in getattr(self.keys, name) or []]

    def resolved(self) -> dict[str, Any]:
        """Gives the values in force for the keys that may be null."""
        family = self.family
        kind = self.optimizer_choice.kind
        rate = self._given_rate("learning_rate")
        if rate is None:
            rate = kind.rate(family.lora_learning_rate if self.lora else family.full_learning_rate)
        values = {
            "prediction_type": family.prediction_type,
            "learning_rate": rate,
            "class_image_steps": self.class_steps,
            "class_image_guidance_scale": self.class_guidance,
            "timestep_sampling": self.timestep_settings.timestep_sampling,
        }
        values |= {key: getattr(self.memory_plan, key) for key in LOSSY_KEYS if getattr(self.keys, key) == AUTO}
        if shift := self.timestep_settings.timestep_shift:
            values["timestep_shift"] = shift
        if self.keys.train_text_encoder:
            usual = rate if math.isclose(kind.rate(0.0), 1.0) else rate / 2
            given = self._given_rate("text_encoder_learning_rate")
            values["text_encoder_learning_rate"] = usual if given is None else given
        if self.keys.clip_skip and not family.skipped_layers:
            values["clip_skip"] = None
        if self.lora:
            values |= {"lora_rank": self.lora.rank, "lora_alpha": float(self.lora.alpha), "lora_dora": self.lora.dora}
        return values

    @property
    def class_guidance(self) -> float:
        stored = self.trained_with.get("model.class_image_guidance_scale")
        scales = (self.keys.class_image_guidance_scale, stored, self.family.usual_guidance)
        return next(scale for scale in scales if scale is not None)

    @property
    def class_steps(self) -> int:
        """A run that resumes keeps the number that its class images were made with."""
        family = self.family
        usual = family.usual_steps or family.class_image_steps or family.sampling_steps
        return self.keys.class_image_steps or self.trained_with.get("model.class_image_steps") or usual

    def _given_rate(self, key: str) -> float | None:
        """A class's default rate is not ours to keep fixed, so a run that resumes keeps the rate that it had."""
        if getattr(self.keys, key) is None and not self.optimizer_choice.is_named:
            return self.trained_with.get(f"model.{key}")
        return getattr(self.keys, key)

    def rates(self) -> dict[str, float]:
        """Gives the learning rate of each component that may train, the denoiser's first, and LoRA+'s rates."""
        values = self.resolved()
        rates = {self.family.denoiser: values["learning_rate"]}
        if self.keys.train_text_encoder:
            rates |= dict.fromkeys(self.family.text_encoders, values["text_encoder_learning_rate"])
        if self.keys.lora_plus_ratio != 1 and isinstance(self.lora, Lora):
            rates |= {name + UP_GROUP: self.keys.lora_plus_ratio * rate for name, rate in rates.items()}
        return rates
