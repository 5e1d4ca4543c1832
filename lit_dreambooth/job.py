"""A parsed config with the objects built from it. Building them loads no weights."""

import inspect
import itertools
import os
import shlex
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from types import NoneType
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from PIL.Image import Image

from lit_dreambooth import datamodule, module
from lit_dreambooth.data.contract import RankGroup
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export import pipeline
from lit_dreambooth.families.components import fill
from lit_dreambooth.families.lora_files import Layer
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.quality import report, subjects
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.quality.scoring import Scorer
from lit_dreambooth.run import REPORT_PAGE, Run, names
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import DEFAULT_STEPS, Settings
from lit_dreambooth.sizing import Sizing
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.generation import ImageGenerator
from lit_dreambooth.training.lora import Lora
from lit_dreambooth.training.network import Network

NOT_TRAINING_KEYS = frozenset(
    {"output_dir", "timeout", "checkpoint_every", "checkpoint_every_minutes", "keep_checkpoints", "config_version"}
    | {"samples", "validation", "wandb", "slurm", "vertex"}
)
"""The keys and sections of `Settings` that a resume may alter. The module and the datamodule list their own."""
ADJUSTABLE_KEYS = ("trainer.precision", "sync", "sync_period", "sync_rank")
"""They change the model a little, but a run must be able to go on with other hardware. So a change is only said."""


@dataclass
class Job:
    config: Namespace
    dump: Callable[..., str]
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

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.model, self.data, self.config)

    def choose(self, prefix: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self.config[f"{prefix}.{name}"] is None:
                self.chosen[f"{prefix}.{name}"] = value
            self.config[f"{prefix}.{name}"] = value

    def index(self, ranks: RankGroup) -> None:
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
        limits = [self.config.trainer.max_steps] if self.config.trainer.max_steps >= 0 else []
        if (self.config.trainer.max_epochs or -1) > 0:
            limits.append(self.data.steps_for_epochs(self.config.trainer.max_epochs))
        if not limits:
            self.chosen["trainer.max_steps"] = self.config.trainer.max_steps = DEFAULT_STEPS
        internals.set_max_steps(self.trainer, min(limits, default=DEFAULT_STEPS))

    def identity(self) -> dict[str, Any]:
        """Gives the keys that decide what is trained, which are all that are not declared free."""
        values = {"seed_everything": self.model.seed}
        for prefix, free in (("model", module.NOT_TRAINING_KEYS), ("data", datamodule.NOT_TRAINING_KEYS)):
            values |= {f"{prefix}.{k}": v for k, v in self.config[prefix].as_dict().items() if k not in free}
        for number, subject in enumerate(self.data.subjects or []):
            compared = vars(subject).keys() - datamodule.NOT_TRAINING_KEYS
            values |= {f"data.subjects[{number}].{name}": getattr(subject, name) for name in sorted(compared)}
        for setting in fields(self.settings):
            if setting.name in (*NOT_TRAINING_KEYS, *ADJUSTABLE_KEYS):
                continue
            value = self.config[setting.name]
            if isinstance(value, Namespace):
                values |= {f"{setting.name}.{name}": one for name, one in value.as_dict().items()}
            else:
                values[setting.name] = value
        return values

    def default_of(self, key: str) -> Any:
        """Gives the default of a key of `identity`."""
        section, _, name = key.rpartition(".")
        if section in ("model", "data"):
            return inspect.signature(getattr(self, section).__init__).parameters[name].default
        if section.startswith("data.subjects"):
            return getattr(datamodule.Subject(""), name)
        defaults = type(self.settings)()
        return getattr(getattr(defaults, section) if section else defaults, name)

    def in_place_of_null(self, key: str) -> Any:
        """Release 0.1 let null into keys of `identity` that take none. It acted as false, or as the default."""
        section, _, name = key.rpartition(".")
        if section not in ("model", "data"):
            return None
        hint = typing.get_type_hints(getattr(self, section).__init__)[name]
        if NoneType in typing.get_args(hint):
            return None
        return False if hint is bool else self.default_of(key)

    def take_up_lora(self, saved: Checkpoint) -> None:
        """Takes from a checkpoint what model.lora_init decided, so that the file is not opened again."""
        model = self.model
        trained_with = saved.manifest["config"]
        if trained_with["model.lora_rank"]:
            layers = frozenset(Layer.of(name)[0] for name in saved.section("weights"))
            rank = model.lora_rank or trained_with["model.lora_rank"]
            dora = model.lora_dora or trained_with["model.lora_dora"]
            model.lora = Lora(rank, model.lora_alpha or rank, None, model.lora_dropout, dora, layers=layers)

    # ---- What it reads and writes ----

    @property
    def uses_wandb(self) -> bool:
        return bool(self.settings.wandb.project) or "WANDB_SWEEP_ID" in os.environ

    def model_locations(self) -> list[tuple[str, str]]:
        """Gives each key that names a model to read, with that name."""
        asked = self.config.model
        found = [(f"model.{name}", asked[name]) for name in ("base", "base_config", "vae", "lora_init") if asked[name]]
        return found + [("model.text_encoders", location) for location in asked.text_encoders or []]

    def model_folders(self) -> list[str]:
        return [names.MODEL, names.EMA_MODEL] if self.model.ema_decay else [names.MODEL]

    def model_patterns(self) -> list[str]:
        """Gives the patterns of all the models' files that the run may write."""
        is_lora = bool(self.model.lora_rank or self.model.lora_init or self.model.lora)
        folders = self.model_folders()
        if is_lora and self.settings.validation.every:
            folders.append(f"{names.LORAS}/{names.STEP}")
        return [pattern for folder in folders for pattern in names.model_files(folder, is_lora)]

    def another_output_dir(self) -> str:
        """Suggests an unused folder for a new run, as a shell takes it."""
        run = self.run
        name = run.location if os.path.basename(run.name) in ("", ".", "..") else run.name
        number = next(n for n in itertools.count(2) if not Run(f"{run.location}-{n}").names())
        return shlex.quote(f"{name}-{number}")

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
    def painter(self) -> ImageGenerator:
        return ImageGenerator(self.model.network, self.model.frozen, self.strategy, self.release_frozen)

    def load_network(self, weights: Mapping[str, Lazy]) -> Network:
        """Gives a network to sample from, whole on the device, with those weights in place of the first ones."""
        device = self.strategy.root_device
        dtype = self.strategy.mixed.dtype
        network = self.model.empty_network(dtype).freeze()
        fill(network, network.prepare(network.initial_weights(self.model.seed) | dict(weights), device), device)
        return network.to(device)

    def paint(self, wanted: Mapping[str, Sequence[int]], network: Network | None = None) -> dict[str, list[Image]]:
        """Samples from that network, or from the module's own."""
        samples = self.config.samples
        painter = (
            ImageGenerator(network, self.model.frozen, self.strategy, self.release_frozen) if network else self.painter
        )
        return painter.generate(wanted, Sampler(self.model.family, samples.steps, samples.guidance_scale), self.square)

    @cached_property
    def scored_subjects(self) -> list[subjects.ScoredSubject]:
        validation = self.settings.validation
        return self.subjects(validation.prompts) if validation.every else []

    def validation_protocol(self) -> dict[str, Any]:
        """Gives what must be the same for two scores to be comparable."""
        return {
            "encoders": self.scorer.encoder_names,
            "prompts": [[*subject.prompts, subject.class_prompt] for subject in self.scored_subjects],
            "images_per_prompt": self.settings.validation.images_per_prompt,
            "sampling": [self.config.samples.steps, self.config.samples.guidance_scale],
        }

    def prompts_to_paint(self) -> list[str]:
        return [*self.config.samples.prompts, *subjects.prompts_of(self.scored_subjects)]

    def embed_prompts(self, prompts: Sequence[str]) -> None:
        """Call before the denoiser loads, since T5 may not fit beside it."""
        for prompt in ["", *prompts] if prompts and not self.model.train_text_encoder else ():
            self.model.frozen.embed_prompt(prompt)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.settings.validation, self.strategy.root_device)

    def subjects(self, templates: Sequence[str] | None, words: str | None = None) -> list[subjects.ScoredSubject]:
        """`words` name the subject of images that have captions alone."""
        data = self.data
        class_prompt = self.settings.validation.class_prompt
        return subjects.find(data.instances, data.store, data.options, templates, class_prompt, words)

    def held_out(self) -> DreamBoothDataModule:
        """The images of validation.data, read as the run's own are, but with no random changes."""
        kept = "instance_prompt resolution trigger caption_field kohya_folders buckets bucket_step min_bucket_size "
        kept += "max_bucket_size upscale background masks cache cache_dir cache_limit_gb caption_encoding caption_lines"
        settings, shared = self.settings.validation, {key: getattr(self.data, key) for key in kept.split()}
        data = DreamBoothDataModule(settings.data, global_batch_size=settings.loss_draws, **shared)
        data.reading_version = self.data.reading_version
        return data

    @cached_property
    def _photos(self) -> list[tuple[str, Image]]:
        return [pair for one in self.subjects(None) for pair in zip(one.captions, one.photos, strict=True)]

    def write_report_page(self, step: int | None = None) -> None:
        step = self.trainer.global_step if step is None else step
        self.run.write(REPORT_PAGE, report.build(self.run, step, self._photos, self.seconds))
