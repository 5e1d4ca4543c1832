"""A parsed config with the objects built from it. Building them loads no weights."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Trainer
from PIL.Image import Image

from lit_dreambooth import datamodule, module
from lit_dreambooth.data.contract import Ranks
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export import pipeline
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.quality import report, subjects
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.quality.scoring import Scorer
from lit_dreambooth.run import REPORT_PAGE, Run
from lit_dreambooth.settings import DEFAULT_STEPS, Settings
from lit_dreambooth.sizing import Sizing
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

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.model, self.data, self.config)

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
