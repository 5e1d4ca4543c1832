"""The model on its device: the network that trains, and the frozen parts beside it. It knows no loss."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_dreambooth import storage
from lit_dreambooth.data.plan.reference_views import Editing
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.objectives import Diffusion, FlowMatching
from lit_dreambooth.model import (
    building,
    state,
)
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.spec import Spec
from lit_dreambooth.parallel import stock
from lit_dreambooth.parallel.precision import MixedPrecision
from lit_dreambooth.parallel.strategy import Parallel, SingleDevice
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.run import migrations
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings.model import ModelKeys
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import gpu
from lit_dreambooth.weights import outlines, parts
from lit_dreambooth.weights.doubts import Doubt

log = logging.getLogger(__name__)


class Model:
    network: Network
    objective: Diffusion | FlowMatching

    def __init__(self, keys: ModelKeys) -> None:
        self.keys = keys
        self.spec = Spec(keys)
        self.attached: Trainer | None = None
        self.device_alone = torch.device("cpu")
        """With no Trainer, it computes on this device."""
        self._data_alone: DreamBoothDataModule | None = None
        self.first_weights: Mapping[str, Lazy] | None = None
        """A run that starts from another's checkpoint takes these in place of the usual first values."""
        self.loaded_by: Parallel | None = None
        self.before_weights_move: Callable[[], None] | None = None
        """What holds the weights' addresses, as a CUDA graph does, asks here to be told."""
        self.plain_layers: list[str] | None = None
        """Under `quantized_matmul` these layers multiply in 16 bits. It is None until they have been tried."""
        self._precision_alone = "32-true"
        self._stand_in: SingleDevice | None = None
        self._frozen: FrozenBase | None = None
        self._card: Card | None = None
        self._seed: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no Trainer, just as a LightningModule's copy has none."""
        return vars(self) | {"attached": None, "before_weights_move": None}

    @property
    def family(self) -> Family:
        return self.spec.family

    @property
    def editing(self) -> Editing:
        family = self.family
        return Editing(family.name, family.most_references, family.enlarges_references)

    def settle_edit_model(self) -> None:
        """A single file that may be an edit model is one by its name, or by the data. `base_config` records that."""
        config = self.family.source.edit_config
        edits = self.family.most_references or (self.data and self.data.reference_folder_count)
        if config and edits and self.loaded_by is None:
            if not self.family.most_references:
                cause = f"The data has references, so {self.keys.base} is taken for {config}, which has its tensors."
                log.warning(f"{cause} If it is another model, set model.base_config.")
            self.take_base_config(config)

    def take_base_config(self, config: str) -> None:
        self.spec.take_base_config(config)
        self._frozen = None

    def keep_model_of(self, manifest: Mapping[str, Any]) -> None:
        """Takes a single file for the model that a checkpoint's run took it for. Call before `settle_edit_model`."""
        if self.keys.base_config or not parts.is_file(self.keys.base) or not self.family.most_references:
            return
        if config := migrations.base_config_of(manifest, self.family.source.edit_config):
            log.warning(f"{self.keys.base} is {self.family.name}. This run goes on taking it for {config}.")
            self.take_base_config(config)

    # ---- Where it computes ----

    @property
    def trainer(self) -> Trainer:
        assert self.attached is not None
        return self.attached

    @property
    def parallel(self) -> Parallel:
        """The Trainer's strategy if it is one of ours, and else what stands in for one."""
        stand_in = self._stand_in
        if self.attached is None:
            if stand_in is None or stand_in.root_device != self.device_alone:
                stand_in = SingleDevice(self.device_alone, precision_plugin=MixedPrecision(self._precision_alone))
        elif isinstance(self.attached.strategy, Parallel):
            return self.attached.strategy
        elif not (isinstance(stand_in, stock.StockAdapter) and stand_in.stock is self.attached.strategy):
            stock.check(self.attached)
            stand_in = stock.StockAdapter(self.attached.strategy)
        self._stand_in = stand_in
        return stand_in

    @property
    def stock_adapter(self) -> stock.StockAdapter | None:
        """What stands in for the strategy of a stock Trainer, which leaves to the module what a run's callbacks do."""
        parallel = self.parallel
        return parallel if isinstance(parallel, stock.StockAdapter) else None

    @property
    def is_on_cpu(self) -> bool:
        return self.parallel.root_device.type == "cpu"

    @property
    def data(self) -> DreamBoothDataModule | None:
        data = getattr(self.attached, "datamodule", self._data_alone)
        return data if isinstance(data, DreamBoothDataModule) else None

    @property
    def seed(self) -> int:
        """A checkpoint's seed comes before `make_trainer`'s, and that before the one of `seed_everything`."""
        found = (self._seed, getattr(self.attached, "seed", None), os.environ.get("PL_GLOBAL_SEED"), 0)
        return int(next(seed for seed in found if seed is not None))

    @property
    def compile_cache(self) -> Path:
        return storage.cache_root(self.data.cache_dir if self.data else None) / "compiled"

    def stand_alone(
        self,
        device: torch.device,
        precision: str,
        seed: int,
        card: Card | None = None,
        data: DreamBoothDataModule | None = None,
    ) -> None:
        """Says where a model with no Trainer computes, and what it was trained on."""
        self.device_alone = device
        self._precision_alone = precision
        self._stand_in = None
        self._data_alone = data
        self._card = card
        self._seed = seed

    @property
    def suits_channels_last(self) -> bool:
        takes_any_layout = self.spec.optimizer_choice.kind.elementwise or bool(self.spec.lora)
        return self.family.denoiser == "unet" and takes_any_layout and not self.parallel.shards_optimizer

    @property
    def uses_channels_last(self) -> bool:
        if self.keys.channels_last is not None:
            return self.keys.channels_last
        # Tensor cores want it in 16 bits. A CPU gains nothing.
        on_tensor_cores = gpu.is_gpu(self.parallel.root_device) and self.parallel.mixed.dtype != torch.float32
        return on_tensor_cores and self.suits_channels_last

    @property
    def suits_cuda_graphs(self) -> bool:
        plan = self.spec.memory_plan
        if plan.offload_blocks or plan.step_in_backward or plan.modulations_ahead:
            return False
        return gpu.is_gpu(self.parallel.root_device) and not self.parallel.shards_optimizer

    def precision_doubts(self) -> list[Doubt]:
        if not (self.family.overflows_fp16 and self.parallel.mixed.dtype == torch.float16):
            return []
        fix = "Set trainer.precision to bf16-mixed, or to 32-true on a GPU that has no bf16."
        return [Doubt(f"{self.family.name} overflows fp16, which gives NaN.", fix, needs_new_run=False)]

    # ---- Loading ----

    @property
    def frozen(self) -> FrozenBase:
        """The VAE and the text encoders, each of which loads on first use."""
        dtype, device = self.parallel.mixed.dtype, self.parallel.root_device
        frozen = self._frozen
        sampler = Sampler(self.family, self.spec.class_steps, self.spec.class_guidance)
        if frozen is None or (frozen.dtype, frozen.device) != (dtype, device):
            tokenizers = outlines.tokenizers_of(self.family, self.keys.max_caption_tokens)
            frozen = FrozenBase(self.family, tokenizers, sampler, dtype, self.keys.train_text_encoder, False)
            frozen.device = device
            self._frozen = frozen
        frozen.sampler = sampler
        frozen.quantized = self.spec.memory_plan.quantize or False
        frozen.offloaded = self.spec.memory_plan.offload_blocks
        frozen.modulates_ahead = self.spec.memory_plan.modulations_ahead
        return frozen

    def release_frozen(self) -> None:
        """Takes off the device the frozen models that no step needs."""
        keeps_vae = bool(self.data and self.data.needs_vae)
        keeps_encoders = bool(self.data and self.data.needs_text_encoders and not self.keys.train_text_encoder)
        self.frozen.release(keeps_vae, keeps_encoders)

    def empty_network(self, dtype: torch.dtype, family: Family | None = None) -> Network:
        spec = self.spec
        return Network.planned(family or self.family, self.keys.train_text_encoder, spec.lora, dtype, spec.memory_plan)

    def resume_from(self, saved: Checkpoint | None) -> None:
        """Has `load` take that checkpoint's weights."""
        self.spec.resumes = saved
        self.spec.trained_with = saved.manifest["config"] if saved else {}
        if saved:
            self.keep_model_of(saved.manifest)
            self.loaded_by = None
            self.plain_layers = saved.manifest.get("plain_layers")

    def load(self) -> Network:
        """Gives the network that trains. One that is loaded already keeps its trained weights."""
        parallel = self.parallel
        earlier = self.loaded_by
        are_whole = isinstance(earlier, SingleDevice) and isinstance(parallel, SingleDevice)
        if earlier and earlier is not parallel and are_whole and earlier.mixed.dtype == parallel.mixed.dtype:
            parallel.optimizers = earlier.optimizers  # They hold a schedule-free result, and the moving average.
            parallel.mixed.start_scaling(parallel.root_device)
        elif earlier is not parallel:
            network = self.empty_network(parallel.mixed.dtype)
            weights = network.initial_weights(self.seed)
            if earlier:
                weights |= {name: earlier.get_weight(weight) for name, weight in self.network.trained().items()}
            elif self.spec.resumes:
                weights |= state.section(self.spec.resumes, "weights", parallel)
            elif self.first_weights:
                weights |= self.first_weights
            building.for_training(network, weights, self.spec, parallel, self.compile_cache, self.uses_channels_last)
            self.network = network
        self.loaded_by = parallel
        self.objective = self.family.objective(self.spec.timestep_settings, parallel.root_device)
        return self.network

    def network_with(self, weights: Mapping[str, Lazy], family: Family | None = None) -> Network:
        """Gives a network to sample from, whole on the device, with those weights in place of the first ones."""
        network = self.empty_network(self.parallel.mixed.dtype, family).freeze()
        building.for_sampling(network, network.initial_weights(self.seed) | dict(weights), self.parallel.root_device)
        return network

    # ---- What it says of itself ----

    @property
    def card(self) -> Card:
        """Its prompts, its steps and its settings."""
        return self._card or Card(self.keys.base, [""], 0, self.keys.training_keys())

    @card.setter
    def card(self, card: Card) -> None:
        self._card = card

    @property
    def square(self) -> tuple[int, int]:
        """The size of a sample, from the resolution that is trained at."""
        trained_at = self._card.settings.get("data.resolution") if self._card else None
        resolution = (self.data and self.data.largest_resolution) or trained_at or self.family.resolution
        side = resolution // self.family.size_multiple * self.family.size_multiple
        return side, side

    def note_training(self, data: DreamBoothDataModule) -> None:
        settings = {"seed_everything": self.seed, **self.keys.training_keys(), **data.training_keys()}
        self._card = Card(self.keys.base, data.prompts, self.card.step, settings, data.triggers)

    def note_step(self, step: int) -> None:
        self._card = replace(self.card, step=step)

    def facts(self) -> dict[str, Any]:
        """Gives what a checkpoint must hold besides tensors. `take_up_facts` reads it."""
        card = {name: value for name, value in asdict(self.card).items() if name not in ("credits", "remarks")}
        return {"seed": self.seed, "card": card, "plain_layers": self.plain_layers}

    def take_up_facts(self, facts: Mapping[str, Any]) -> None:
        self._seed = facts["seed"]
        self.plain_layers = facts.get("plain_layers")
        self._card = Card(**{**facts["card"], "base": self.keys.base})
