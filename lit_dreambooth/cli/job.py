"""`Job` and what takes or gives one, for programs that were written against release 0.1.

Nothing in the package uses this file. `_moved.py` leads the old names here.
"""

import argparse
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jsonargparse import Namespace
from PIL.Image import Image

from lit_dreambooth import callbacks
from lit_dreambooth.cli import lightning_cli, opening, subclasses
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.data.contract import RankGroup
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.export.card import Card
from lit_dreambooth.fitting import evaluation, keys, places
from lit_dreambooth.fitting.base import ImageReader, RunTrainer
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel import children
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings, Settings
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.training.generation import ImageGenerator


def _of(owner: str, name: str) -> Any:
    """Gives a property that stands for an attribute of one of the job's objects."""
    return property(
        lambda job: getattr(getattr(job, owner), name), lambda job, value: setattr(getattr(job, owner), name, value)
    )


class Job:
    settings = _of("trainer", "settings")
    model = _of("trainer", "module")
    data = _of("trainer", "data")
    strategy = _of("trainer", "parallel")
    run = _of("trainer", "run")
    sizing = _of("trainer", "sizing")
    seconds = _of("trainer", "seconds")
    image_readers = _of("trainer", "image_readers")
    square = _of("model", "square")
    scorer = _of("_evaluation", "scorer")
    scored_subjects = _of("_evaluation", "scored_subjects")

    config: Namespace
    dump: Callable[..., str]
    trainer: RunTrainer
    chosen: dict[str, Any]

    def __init__(
        self,
        config: Namespace,
        dump: Callable[..., str],
        settings: Settings,
        model: DreamBooth,
        data: DreamBoothDataModule,
        trainer: RunTrainer,
        chosen: dict[str, Any] | None = None,
        seconds: Mapping[str, float] | None = None,
        image_readers: list[ImageReader] | None = None,
    ) -> None:
        self.config = config
        self.dump = dump
        self.trainer = trainer
        self.chosen = chosen or {}
        self.settings = settings
        trainer.attach(model, data)
        trainer.spend(seconds or {})
        trainer.image_readers += image_readers or []
        self.choose("trainer", {"precision": trainer.precision})

    @classmethod
    def of(cls, trainer: RunTrainer) -> "Job":
        config = Namespace()
        for name, value in keys.config_of(trainer).items():
            config[name] = Namespace(**value) if isinstance(value, dict) else value
        return cls(
            config, lambda one: json.dumps(one.as_dict()), trainer.settings, trainer.module, trainer.data, trainer
        )

    @property
    def stands_for(self) -> RunTrainer:
        """`_moved.py` passes this where a function that took a job is given one."""
        return self.trainer

    @cached_property
    def _evaluation(self) -> evaluation.Evaluation:
        return evaluation.Evaluation(self.trainer)

    def spend(self, seconds: Mapping[str, float]) -> None:
        self.trainer.spend(seconds)

    def choose(self, prefix: str, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if self.config.get(f"{prefix}.{name}") is None:
                self.chosen[f"{prefix}.{name}"] = value
            self.config[f"{prefix}.{name}"] = value

    def choose_sampling(self) -> None:
        """The config's `samples` were what counted, so a change to them is taken over."""
        self.settings.samples = SampleSettings(**self.config.samples.as_dict())
        self.config.samples.update(Namespace(**vars(evaluation.samples_in_force(self.trainer))))

    def update_config(self) -> None:
        """Writes into the config what has been chosen for its nulls."""
        if self.data.is_indexed:
            self.choose("data", self.data.resolved())
            self.choose("model", self.model.resolved())
            self.chosen |= keys.chosen(self.trainer)
            self.config.update(Namespace(**self.chosen))
            self.choose_sampling()

    def index(self, ranks: RankGroup) -> None:
        self.data.index(**vars(self.model.data_needs()) | {"ranks": ranks})
        self.model.settle_length(self.data)
        self.update_config()

    def identity(self) -> dict[str, Any]:
        return keys.identity(self.trainer)

    def release_frozen(self) -> None:
        self.model.release_frozen()

    def fetch(self) -> list[str]:
        return places.fetch(self.trainer)

    @property
    def painter(self) -> ImageGenerator:
        generator: ImageGenerator = self.model.generator()
        return generator

    def paint(self, wanted: Mapping[str, Sequence[int]]) -> dict[str, list[Image]]:
        self.choose_sampling()
        return evaluation.generate(self.trainer, wanted)

    def prompts_to_paint(self) -> list[str]:
        return [*self.config.samples.prompts, *self._evaluation.prompts]

    def embed_prompts(self, prompts: Sequence[str]) -> None:
        self.model.embed_prompts(prompts)

    def subjects(self, templates: Sequence[str] | None) -> list[ScoredSubject]:
        return self._evaluation.subjects(templates)

    def held_out(self) -> DreamBoothDataModule:
        return self._evaluation.held_out()

    def write_report_page(self) -> None:
        self._evaluation.write_report_page()


def job_of_callback(self: Any) -> Job:
    return Job.of(self.trainer)


def _job_around(parsed: DreamBoothCLI, trainer: RunTrainer) -> Job:
    return Job(parsed.config, parsed.parser.dump, trainer.settings, trainer.module, trainer.data, trainer)


def job(self: DreamBoothCLI, alone: bool = False, **trainer_overrides: Any) -> Job:
    return _job_around(self, self.build(not alone, **trainer_overrides))


def job_elsewhere(self: DreamBoothCLI) -> Job:
    return _job_around(self, self.build_elsewhere())


def parse_config(argv: Sequence[str], command: str = "fit") -> Namespace:
    return DreamBoothCLI(argv, command).config


def build_data(config: Namespace) -> DreamBoothDataModule:
    data: DreamBoothDataModule = subclasses.build(DreamBoothDataModule, config.data)
    return data


def train(job: Job) -> Job:
    job.settings.samples = SampleSettings(**job.config.samples.as_dict())
    job.trainer.callbacks += callbacks.for_run(job.trainer)  # Given ones stay with the trainer afterwards.
    job.trainer.fit(job.model, job.data)
    job.update_config()
    return job


def fit(argv: Sequence[str]) -> Job:
    children.follow_parent()
    parsed = lightning_cli.DreamBoothCLI(argv)
    with parsed.reader.locating_errors():
        return train(job(parsed))


@dataclass
class Trained:
    job: Job
    weights: Mapping[str, Lazy]
    saved: Checkpoint | None = None

    @classmethod
    def open(cls, own: argparse.Namespace, rest: Sequence[str], command: str, foreign: bool = False) -> "Trained":
        opened = opening.open_model(own, rest, command, foreign)
        return cls(Job.of(opened.trainer), opened.weights, opened.saved)

    @property
    def card(self) -> Card:
        return opening.Opened(self.job.trainer, self.weights, self.saved).card

    def load(self, prompts: Sequence[str]) -> Job:
        self.job.model.load_for_sampling(self.weights, prompts)
        self.job.choose_sampling()
        return self.job


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Returns the length of the union of (start, end) spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
