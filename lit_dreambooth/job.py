"""A parsed config with the objects built from it. Building them loads no weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch import Trainer
from PIL.Image import Image

from lit_dreambooth import datamodule, module
from lit_dreambooth.data.contract import Ranks
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export import pipeline
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import advice, internals, memory
from lit_dreambooth.parallel.cost import Link, Workload
from lit_dreambooth.parallel.memory import Footprint, Placement
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.quality import report, subjects
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.quality.scoring import Scorer
from lit_dreambooth.run import REPORT_PAGE, Run
from lit_dreambooth.settings import DEFAULT_STEPS, Settings
from lit_dreambooth.training.lora import Lora
from lit_dreambooth.training.network import Network
from lit_dreambooth.training.painter import Painter


@dataclass
class Job:
    config: Namespace
    dump: Callable[[Namespace], str]
    settings: Settings
    model: DreamBooth
    data: DreamBoothDataModule
    trainer: Trainer
    chosen: dict[str, Any] = field(default_factory=dict)
    """The values chosen for keys that were null."""
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Where the run's time went, by activity."""
    image_readers: list[Callable[[str, int, dict[str, list[Image]]], None]] = field(default_factory=list)
    """Are given each grid's kind, step and images."""

    def spend(self, seconds: Mapping[str, float]) -> None:
        for activity, spent in seconds.items():
            self.seconds[activity] += spent

    @property
    def strategy(self) -> Parallel:
        return self.model.parallel

    @cached_property
    def run(self) -> Run:
        return Run(self.settings.output_dir)

    def choose(self, prefix: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self.config[f"{prefix}.{name}"] is None:
                self.chosen[f"{prefix}.{name}"] = value
            self.config[f"{prefix}.{name}"] = value

    def index(self, ranks: Ranks) -> None:
        """Finds the images, and settles what depends on them. Call on all ranks."""
        family = self.model.family
        self.data.index(
            resolution=family.resolution, size_multiple=family.size_multiple, seed=self.model.seed, ranks=ranks
        )
        self.choose("data", self.data.resolved())
        self.choose("model", self.model.resolved())
        if self.config.samples.prompts is None:
            self.config.samples.prompts = [*self.data.prompts[:2], *self.data.class_prompts[:2]]
        self.choose_sampling()
        limits = [self.config.trainer.max_steps] * (self.config.trainer.max_steps >= 0)
        if (self.config.trainer.max_epochs or -1) > 0:
            limits.append(self.data.steps_for_epochs(self.config.trainer.max_epochs))
        if not limits:
            self.chosen["trainer.max_steps"] = self.config.trainer.max_steps = DEFAULT_STEPS
        internals.set_max_steps(self.trainer, min(limits, default=DEFAULT_STEPS))

    def identity(self) -> dict[str, Any]:
        """The keys that decide what is trained."""
        values = {"seed_everything": self.model.seed}
        for prefix, free in (("model", module.NOT_TRAINING_KEYS), ("data", datamodule.NOT_TRAINING_KEYS)):
            values |= {f"{prefix}.{k}": v for k, v in self.config[prefix].as_dict().items() if k not in free}
        return values

    def release_frozen(self) -> None:
        """Takes off the device the models that no step needs."""
        self.model.frozen.release(
            self.data.needs_vae, self.data.needs_text_encoders and not self.model.train_text_encoder
        )

    def fetch(self) -> list[str]:
        """Downloads every model that the job needs, and gives their names."""
        family = self.model.family
        family.source.digest(*family.models, *family.text_encoders.values(), "scheduler")
        if not self.model.lora:
            pipeline.copied_files(family)
        if self.settings.validation.every:
            self.scorer.load()
        return [self.model.base, *(self.scorer.encoders if self.settings.validation.every else ())]

    @cached_property
    def _trained_shapes(self) -> list[torch.Size]:
        return [weight.shape for weight in self.model.empty_network(self.strategy.mixed.dtype).trained().values()]

    def checkpoint_bytes(self) -> float:
        return sum(map(math.prod, self._trained_shapes)) * (4 + self._state_bytes)

    # ---- Images ----

    def choose_sampling(self) -> None:
        samples, on_cpu = self.config.samples, self.strategy.root_device.type == "cpu"
        usual = {
            "images_per_prompt": 1 if on_cpu else 4,
            "steps": 10 if on_cpu else 25,
            "guidance_scale": self.model.family.guidance_scale,
        }
        samples.update(Namespace(**{name: value for name, value in usual.items() if samples[name] is None}))

    @property
    def square(self) -> tuple[int, int]:
        family = self.model.family
        side = (self.data.resolution or family.resolution) // family.size_multiple * family.size_multiple
        return side, side

    @cached_property
    def painter(self) -> Painter:
        return Painter(self.model.network, self.model.frozen, self.strategy, self.release_frozen)

    def paint(self, wanted: Mapping[str, Sequence[int]]) -> dict[str, list[Image]]:
        samples = self.config.samples
        return self.painter.paint(
            wanted, Sampler(self.model.family, samples.steps, samples.guidance_scale), self.square
        )

    @cached_property
    def scored_subjects(self) -> list[subjects.Subject]:
        validation = self.settings.validation
        return self.subjects(validation.prompts) if validation.every else []

    def prompts_to_paint(self) -> list[str]:
        return [*self.config.samples.prompts, *subjects.prompts_of(self.scored_subjects)]

    def embed_prompts(self, prompts: Sequence[str]) -> None:
        """Call before the denoiser loads, since T5 may not fit beside it."""
        for prompt in ["", *prompts] if prompts and not self.model.train_text_encoder else ():
            self.model.frozen.embed_prompt(prompt)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.settings.validation, self.strategy.root_device)

    def subjects(self, templates: Sequence[str] | None) -> list[subjects.Subject]:
        data = self.data
        return subjects.find(data.instances, data.store, data.options, templates, self.settings.validation.class_prompt)

    def held_out(self) -> DreamBoothDataModule:
        """The images of validation.data, read as the run's own are, but with no random changes."""
        kept = "instance_prompt resolution trigger caption_field kohya_folders buckets bucket_step min_bucket_size "
        kept += "max_bucket_size upscale background masks cache cache_dir cache_limit_gb"
        settings, shared = self.settings.validation, {key: getattr(self.data, key) for key in kept.split()}
        return DreamBoothDataModule(settings.data, global_batch_size=settings.loss_draws, **shared)

    @cached_property
    def _photos(self) -> list[tuple[str, Image]]:
        return [pair for one in self.subjects(None) for pair in zip(one.captions, one.photos, strict=True)]

    def write_report_page(self) -> None:
        self.run.write(REPORT_PAGE, report.build(self.run, self.trainer.global_step, self._photos, self.seconds))

    # ---- Memory ----

    @property
    def _state_bytes(self) -> float:
        return self.model.optimizer_choice.state_bytes(self._trained_shapes) + 4 * bool(self.model.ema_decay)

    def footprint(
        self, device_type: str | None = None, size: tuple[int, int] | None = None, as_lora: bool = False
    ) -> Footprint:
        """For images of that size, or of the largest bucket."""
        model, dtype = self.model, self.strategy.mixed.dtype
        lora = Lora(advice.LORA_RANK, advice.LORA_RANK) if as_lora else model.lora
        network = Network(model.family, model.train_text_encoder, lora, dtype, bool(model.quantize))
        network.quantize(None, torch.device("meta"))
        kind = device_type or ("cuda" if self.strategy.root_device.type == "cuda" else "cpu")
        return Footprint.of(
            model.family, network, size or self.data.largest_bucket, model.frozen.tokenizers.length, dtype, kind
        )

    def placement(self, devices: int | None = None, nodes: int | None = None) -> Placement:
        devices, nodes = devices or self.trainer.world_size, nodes or self.trainer.num_nodes
        images = math.ceil(self.data.images_per_step * self.strategy.team_size(devices // nodes) / devices)
        label = self.strategy.label
        return Placement(
            strategy="ddp" if label == Parallel.label and devices > 1 else label,
            devices=devices,
            devices_per_node=devices // nodes,
            images=images,
            micro_batch_size=self.config.data.micro_batch_size or images,
            state_bytes=self._state_bytes,
            checkpointing=self.model.gradient_checkpointing,
            sync=self.settings.sync if devices > 1 else "exact",
        )

    @property
    def device_memory(self) -> int:
        return memory.capacity(self.strategy.root_device, self.trainer.num_devices)

    def memory_fixes(
        self, footprint: Footprint, placement: Placement, room: int, size: tuple[int, int] | None = None
    ) -> list[tuple[str, int]]:
        lora = None if self.model.lora else self.footprint(footprint.device_type, size, as_lora=True)
        return advice.memory_fixes(
            footprint, lora, placement, self.model.optimizer_choice.state_bytes(self._trained_shapes), room
        )

    # ---- Speed ----

    def speed_fixes(self, work: Workload, link: Link, one_device: float, nodes: int) -> list[advice.Fix]:
        return advice.speed_fixes(
            work,
            link,
            images=self.data.images_per_step,
            batch=self.data.global_batch_size,
            nodes=nodes,
            one_device=one_device,
            lora_shapes=self._lora_shapes(),
            can_sync=not self.strategy.shards_optimizer,
        )

    def _lora_shapes(self) -> list[tuple[int, ...]] | None:
        """What a LoRA would exchange, unless one is trained already."""
        if self.model.lora:
            return None
        lora = Lora(advice.LORA_RANK, advice.LORA_RANK)
        network = Network(self.model.family, self.model.train_text_encoder, lora, self.strategy.mixed.dtype)
        return [tuple(parameter.shape) for parameter in network.trained().values()]
