"""What follows from the `model` keys and the Trainer, and how the network is built and loaded."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lit_dreambooth import storage
from lit_dreambooth.adapters.adapter import Adapter
from lit_dreambooth.adapters.frozen_lora import FrozenLoras
from lit_dreambooth.adapters.lokr import Lokr
from lit_dreambooth.adapters.lora import Lora
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.objectives import TimestepSettings
from lit_dreambooth.model import sample_base, state
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.model.memory_plan import AUTO, LOSSY_KEYS, MemoryPlan
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import compile_blocks
from lit_dreambooth.optim.optimizers import UP_GROUP, OptimizerSpec, is_well_known
from lit_dreambooth.optim.schedules import ScheduleSpec
from lit_dreambooth.parallel import internals, stock
from lit_dreambooth.parallel.precision import MixedPrecision
from lit_dreambooth.parallel.strategy import Parallel, SingleDevice
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu, libraries
from lit_dreambooth.weights import outlines
from lit_dreambooth.weights.components import build_empty, fill
from lit_dreambooth.weights.loras.existing import ExistingLora
from lit_dreambooth.weights.loras.layers import Layer
from lit_dreambooth.weights.opening import open_family


class LoadingModel(ModelKeys, LightningModule):
    network: Network
    resumes: Checkpoint | None = None
    """The run's checkpoint that training goes on from."""
    trained_with: Mapping[str, Any] = MappingProxyType({})
    """These are the keys of the stored run that goes on. A null key keeps its value there, whatever the default is."""
    first_weights: Mapping[str, Lazy] | None = None
    """A run that starts from another's checkpoint takes these in place of the usual first values."""
    may_outline = False
    """The model is only to be sized, so a recipe's base need not be downloaded."""
    _card: Card | None = None
    _seed: int | None = None
    _cache_root: Path | None = None
    _adapter: SingleDevice | None = None
    _loaded_by: Parallel | None = None
    _frozen: FrozenBase | None = None
    _precision_alone = "32-true"
    _planned: MemoryPlan | None = None
    _stored_layers: frozenset[Layer] = frozenset()

    # ---- What follows from the keys. None of it loads weights. ----

    @property
    def seed(self) -> int:
        """A checkpoint's seed comes before `make_trainer`'s, and that before the one of `seed_everything`."""
        found = (self._seed, getattr(self._trainer, "seed", None), os.environ.get("PL_GLOBAL_SEED"), 0)
        return int(next(seed for seed in found if seed is not None))

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @cached_property
    def family(self) -> Family:
        libraries.import_bitsandbytes()
        return open_family(
            self.base,
            self.base_config,
            self.prediction_type,
            self.max_caption_tokens,
            self.vae,
            self.text_encoders,
            self.clip_skip,
            self.may_outline,
        )

    @property
    def timestep_settings(self) -> TimestepSettings:
        settings = TimestepSettings(**{name: getattr(self, name) for name in TimestepSettings._fields})
        if self.timestep_sampling:
            return settings
        usual = self.family.usual_timesteps
        if stored := self.trained_with.get("model.timestep_sampling"):
            sampling, shift = stored, self.trained_with.get("model.timestep_shift")
        elif (self.logit_mean, self.logit_std) != (usual.logit_mean, usual.logit_std):
            sampling, shift = "logit_normal", None
        else:
            sampling, shift = usual.timestep_sampling, usual.timestep_shift
        return settings._replace(timestep_sampling=sampling, timestep_shift=self.timestep_shift or shift)

    @cached_property
    def optimizer_choice(self) -> OptimizerSpec:
        return OptimizerSpec(self.optimizer, self.optimizer_args)

    @property
    def schedule_choice(self) -> ScheduleSpec:
        return ScheduleSpec(self)

    def _adapter_of(self, rank: int, dora: bool, **chosen: Any) -> Adapter:
        shared: dict[str, Any] = {"conv_rank": self.lora_conv_rank, "conv_alpha": self.lora_conv_alpha, **chosen}
        shared["stored_layers"] = self._stored_layers
        if self.adapter == "lokr":
            return Lokr(rank, self.lora_alpha or rank, factor=self.lokr_factor, **shared)
        shared |= {"dropout": self.lora_dropout, "dora": self.lora_dora or dora}
        return Lora(rank, self.lora_alpha or rank, starts_uniform=self.lora_start == "uniform", **shared)

    @cached_property
    def lora(self) -> Adapter | None:
        """The adapter that trains, of whichever kind, or None where all weights do."""
        existing = None
        if self.lora_init:
            parts = (self.family.denoiser, *self.family.trainable_encoders)
            models = {name: build_empty(self.family, name) for name in parts}
            existing = ExistingLora(self.lora_init, self.family, models)
        rank = self.lora_rank or (existing.rank if existing else None)
        if rank is None:
            return None
        targets = tuple(self.lora_targets) if self.lora_targets else None
        return self._adapter_of(rank, bool(existing and existing.is_dora), targets=targets, existing=existing)

    @cached_property
    def frozen_loras(self) -> FrozenLoras | None:
        """Beside an outline they are left out, since they may need a download."""
        return FrozenLoras(self.frozen_lora, self.family) if self.frozen_lora and not self.is_outline else None

    @property
    def is_outline(self) -> bool:
        return isinstance(self.family.source, outlines.Outline)

    @cached_property
    def _sample_bases(self) -> dict[tuple[str, str | None], Family]:
        return {}

    def sampled_family(self, samples: SampleSettings) -> Family:
        """Gives the model that those settings sample on."""
        if not samples.base:
            return self.family
        key = (samples.base, samples.base_config)
        if key not in self._sample_bases:
            self._sample_bases[key] = sample_base.open_sample_base(samples, self, self.family, self.may_outline)
        return self._sample_bases[key]

    def take_up_lora(self, saved: Checkpoint) -> None:
        """Takes from a checkpoint what lora_init decided, so that the file is not opened again."""
        trained_with = saved.manifest["config"]
        if trained_with["model.lora_rank"]:
            layers = frozenset(Layer.of(name)[0] for name in saved.section("weights"))
            rank = self.lora_rank or trained_with["model.lora_rank"]
            self.lora = self._adapter_of(rank, trained_with["model.lora_dora"], layers=layers)

    def keep_layers(self, trained_with: Mapping[str, Any], names: Iterable[str]) -> None:
        """Adapts the layers of a stored adapter's weights, where the keys leave them to the family's default."""
        if not trained_with["model.lora_rank"] or trained_with.get("model.lora_targets") != self.lora_targets:
            return
        self._stored_layers = frozenset(Layer.of(name)[0] for name in names)
        if made := vars(self).get("lora"):
            self.lora = replace(made, stored_layers=self._stored_layers)

    def resume_from(self, saved: Checkpoint | None) -> None:
        """Has `configure_model` load that checkpoint's weights."""
        self.resumes = saved
        self.trained_with = saved.manifest["config"] if saved else {}
        if saved:
            self._loaded_by = None

    @property
    def keys_to_plan(self) -> list[str]:
        """The memory keys that are `auto`, but for those that a resumed run has settled."""
        settled = LOSSY_KEYS if self.resumes else ()
        return [one.name for one in fields(MemoryPlan) if getattr(self, one.name) == AUTO and one.name not in settled]

    @property
    def unplanned(self) -> MemoryPlan:
        """The memory keys, with their defaults in place of those that are still to be planned."""
        trained_with = self.resumes.manifest["config"] if self.resumes else {}
        kept = {key: trained_with[f"model.{key}"] for key in LOSSY_KEYS if f"model.{key}" in trained_with}
        given = {one.name: getattr(self, one.name) for one in fields(MemoryPlan)}
        return MemoryPlan(**kept | {key: value for key, value in given.items() if value != AUTO})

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
        found = [(f"model.{name}", getattr(self, name)) for name in names if getattr(self, name)]
        lists = ("text_encoders", "frozen_lora")
        return found + [(f"model.{name}", location) for name in lists for location in getattr(self, name) or []]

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
            "class_image_steps": self._class_steps,
            "class_image_guidance_scale": self._class_guidance,
            "timestep_sampling": self.timestep_settings.timestep_sampling,
        }
        values |= {key: getattr(self.memory_plan, key) for key in LOSSY_KEYS if getattr(self, key) == AUTO}
        if shift := self.timestep_settings.timestep_shift:
            values["timestep_shift"] = shift
        if self.train_text_encoder:
            usual = rate if math.isclose(kind.rate(0.0), 1.0) else rate / 2
            given = self._given_rate("text_encoder_learning_rate")
            values["text_encoder_learning_rate"] = usual if given is None else given
        if self.clip_skip and not family.skipped_layers:
            values["clip_skip"] = None
        if self.lora:
            values |= {"lora_rank": self.lora.rank, "lora_alpha": float(self.lora.alpha), "lora_dora": self.lora.dora}
        return values

    @property
    def _class_guidance(self) -> float:
        stored = self.trained_with.get("model.class_image_guidance_scale")
        scales = (self.class_image_guidance_scale, stored, self.family.usual_guidance)
        return next(scale for scale in scales if scale is not None)

    @property
    def _class_steps(self) -> int:
        """A run that resumes keeps the number that its class images were made with."""
        family = self.family
        usual = family.usual_steps or family.class_image_steps or family.sampling_steps
        return self.class_image_steps or self.trained_with.get("model.class_image_steps") or usual

    def _given_rate(self, key: str) -> float | None:
        """A class's default rate is not ours to keep fixed, so a run that resumes keeps the rate that it had."""
        if getattr(self, key) is None and not self.optimizer_choice.is_named:
            return self.trained_with.get(f"model.{key}")
        return getattr(self, key)

    def rates(self) -> dict[str, float]:
        """Gives the learning rate of each component that may train, the denoiser's first, and LoRA+'s rates."""
        values = self.resolved()
        rates = {self.family.denoiser: values["learning_rate"]}
        if self.train_text_encoder:
            rates |= dict.fromkeys(self.family.text_encoders, values["text_encoder_learning_rate"])
        if self.lora_plus_ratio != 1 and isinstance(self.lora, Lora):
            rates |= {name + UP_GROUP: self.lora_plus_ratio * rate for name, rate in rates.items()}
        return rates

    # ---- What follows from the Trainer, if there is one ----

    @property
    def parallel(self) -> Parallel:
        """The Trainer's strategy if it is one of ours, and else what stands in for one."""
        strategy = self._trainer.strategy if self._trainer else None
        if isinstance(strategy, Parallel):
            return strategy
        if strategy is None:
            if self._adapter is None or self._adapter.root_device != self.device:
                self._adapter = SingleDevice(self.device, precision_plugin=MixedPrecision(self._precision_alone))
        elif not (isinstance(self._adapter, stock.StockAdapter) and self._adapter.stock is strategy):
            stock.check(self.trainer)
            self._adapter = stock.StockAdapter(strategy)
        assert self._adapter is not None
        return self._adapter

    @property
    def is_on_cpu(self) -> bool:
        return self.parallel.root_device.type == "cpu"

    @property
    def data(self) -> DreamBoothDataModule | None:
        data = getattr(self._trainer, "datamodule", None)
        return data if isinstance(data, DreamBoothDataModule) else None

    @property
    def cache_root(self) -> Path:
        return self._cache_root or storage.cache_root(self.data.cache_dir if self.data else None)

    @cache_root.setter
    def cache_root(self, folder: Path) -> None:
        self._cache_root = folder

    @property
    def suits_channels_last(self) -> bool:
        takes_any_layout = self.optimizer_choice.kind.elementwise or bool(self.lora)
        return self.family.denoiser == "unet" and takes_any_layout and not self.parallel.shards_optimizer

    @property
    def uses_channels_last(self) -> bool:
        if self.channels_last is not None:
            return self.channels_last
        # Tensor cores want it in 16 bits. A CPU gains nothing.
        on_tensor_cores = gpu.is_gpu(self.parallel.root_device) and self.parallel.mixed.dtype != torch.float32
        return on_tensor_cores and self.suits_channels_last

    @property
    def suits_cuda_graphs(self) -> bool:
        if self.memory_plan.offload_blocks or self.memory_plan.step_in_backward:
            return False
        return gpu.is_gpu(self.parallel.root_device) and not self.parallel.shards_optimizer

    @property
    def suits_compile_trial(self) -> bool:
        """Compiled kernels follow the first shapes that they meet, so a resumed run may round in another way."""
        if self.parallel.shards_optimizer or self.network.has_dropout or torch.are_deterministic_algorithms_enabled():
            return False
        if self.memory_plan.step_in_backward:  # The trial compares whole gradients, for which there is no room.
            return False
        return self.is_on_cpu or gpu.is_gpu(self.parallel.root_device)

    @property
    def compile_cache(self) -> Path:
        return self.cache_root / "compiled"

    # ---- Loading ----

    @property
    def frozen(self) -> FrozenBase:
        """The VAE and the text encoders, each of which loads on first use."""
        parallel = self.parallel
        frozen = self._frozen
        sampler = Sampler(self.family, self._class_steps, self._class_guidance)
        if frozen is None or (frozen.dtype, frozen.device) != (parallel.mixed.dtype, parallel.root_device):
            tokenizers = outlines.tokenizers_of(self.family, self.max_caption_tokens)
            frozen = FrozenBase(self.family, tokenizers, sampler, parallel.mixed.dtype, self.train_text_encoder, False)
            frozen.device = parallel.root_device
            self._frozen = frozen
        frozen.sampler = sampler
        frozen.quantized = self.memory_plan.quantize or False
        frozen.offloaded = self.memory_plan.offload_blocks
        return frozen

    def release_frozen(self) -> None:
        """Takes off the device the frozen models that no step needs."""
        keeps_vae = bool(self.data and self.data.needs_vae)
        keeps_encoders = bool(self.data and self.data.needs_text_encoders and not self.train_text_encoder)
        self.frozen.release(keeps_vae, keeps_encoders)

    def empty_network(self, dtype: torch.dtype, family: Family | None = None) -> Network:
        return Network.planned(family or self.family, self.train_text_encoder, self.lora, dtype, self.memory_plan)

    def configure_model(self) -> None:
        """Loads the network. One that is loaded already keeps its trained weights."""
        parallel = self.parallel
        earlier = self._loaded_by
        if earlier is None or not self._can_keep_network(earlier, parallel):
            self._load_network(parallel, earlier)
        elif earlier is not parallel:
            parallel.optimizers = earlier.optimizers  # They hold a schedule-free result, and the moving average.
            parallel.mixed.start_scaling(parallel.root_device)
        self._loaded_by = parallel
        self.objective = self.family.objective(self.timestep_settings, parallel.root_device)

    def _can_keep_network(self, earlier: Parallel, now: Parallel) -> bool:
        if earlier is now:
            return True
        are_whole = isinstance(earlier, SingleDevice) and isinstance(now, SingleDevice)
        return are_whole and earlier.mixed.dtype == now.mixed.dtype

    def _load_network(self, parallel: Parallel, earlier: Parallel | None) -> None:
        network = self.empty_network(parallel.mixed.dtype)
        weights = network.initial_weights(self.seed)
        if earlier:
            weights |= {name: earlier.get_weight(weight) for name, weight in self.network.trained().items()}
        elif self.resumes:
            weights |= state.section(self.resumes, "weights", parallel)
        elif self.first_weights:
            weights |= self.first_weights
        weights = network.prepare(weights, parallel.root_device)
        if self.frozen_loras:
            self.frozen_loras.attach(network.denoiser, parallel.mixed.dtype, parallel.root_device)
        if share := self.memory_plan.gradient_checkpointing:
            network.recompute_activations(share)
        if self.compiles:
            compile_blocks(network.blocks(self.family.repeated_blocks), self.compile_cache)
        parallel.load(network, weights, network.blocks(self.family.sharded_blocks))
        if self.uses_channels_last:
            # An optimizer of another package may take its weights for contiguous.
            takes_any_layout = is_well_known(self.optimizer_choice.load_class())
            for parameter in network.parameters():
                if parameter.ndim == 4 and (takes_any_layout or not parameter.requires_grad):
                    parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
        constant = {name for name, _ in network.named_buffers()} | network.waiting_names()
        internals.keep_from_ddp(self, [f"network.{name}" for name in constant])
        self.network = network if parallel.shards_optimizer else network.settle()

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """After `ddp_spawn`, Lightning hands the trained weights to a module that has built nothing."""
        if self._loaded_by is None:
            self.configure_model()
        outcome = super().load_state_dict(state_dict, *args, **kwargs)
        if self.network.offloader:  # The weights that wait have been written over each other in their slots.
            self.network.to(next(self.network.parameters()).device)
        return outcome

    def network_with(self, weights: Mapping[str, Lazy], family: Family | None = None) -> Network:
        """Gives a network to sample from, whole on the device, with those weights in place of the first ones."""
        return self._fill(self.empty_network(self.parallel.mixed.dtype, family).freeze(), weights)

    def _fill(self, network: Network, weights: Mapping[str, Lazy]) -> Network:
        device = self.parallel.root_device
        fill(network, network.prepare(network.initial_weights(self.seed) | dict(weights), device), device)
        return network.to(device).settle()

    def stand_alone(self, device: torch.device, precision: str, card: Card, seed: int) -> None:
        """Says where a model with no Trainer computes, and what it was trained on."""
        overflows = self.family.overflows_fp16 and precision == "16-mixed"
        self._precision_alone = "32-true" if overflows else precision
        self._card = card
        self._seed = seed
        self.to(device)
