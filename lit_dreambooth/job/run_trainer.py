"""The Trainer that a run's callbacks and checks are given."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Timer
from PIL.Image import Image

from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.model.evaluation import Evaluation
from lit_dreambooth.module import DreamBooth
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.planning import grids
from lit_dreambooth.planning.planner import Sizing
from lit_dreambooth.quality import report
from lit_dreambooth.run import Run
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.settings import SampleSettings, Settings
from lit_dreambooth.settings.data import as_list
from lit_dreambooth.system import told

ImageReader = Callable[[str, int, dict[str, list[Image]]], None]


class RunTrainer(Trainer):
    """A Trainer with a run's folder and settings.

    Args:
        settings: These are the run's own keys.
        seed: The module trains with this seed. None leaves it to `seed_everything`.
        asked: These are the keys as they were given, by section, with a class path for each object. The saved config
            is made from them.
        options: These are the arguments of Lightning's Trainer.
    """

    callbacks: list[Callback]
    datamodule: DreamBoothDataModule | None
    log_every_n_steps: int

    def __init__(self, settings: Settings, seed: int | None, asked: Mapping[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.settings = settings
        self.seed = seed
        self.asked = asked
        self.run = Run(settings.output_dir)
        self.seconds: dict[str, float] = defaultdict(float)
        """Where the run's time went, by activity."""
        self.image_readers: list[ImageReader] = []
        """Each is given every grid's kind, step and images."""
        self.origin: dict[str, Any] | None = None
        """This names the checkpoint that `start_from` gave the first weights from."""
        self.source: Checkpoint | None = None
        """That is this checkpoint, in the job that begins a fork."""
        self.changes: list[dict[str, Any]] = []
        """Each holds a `step`, and `what` was changed after it by `accept_changes`."""
        self.earlier_warnings: list[str] = []
        """The run was given these before this job."""

    def attach(self, model: DreamBooth, data: DreamBoothDataModule) -> None:
        """Joins the three without starting any rank, so that they can be checked and sized."""
        if model is not self.lightning_module or data is not self.datamodule:
            vars(self).pop("sizing", None)
        self.strategy.connect(model)
        self.datamodule = data
        data.prior = model.prior
        model.trainer = self

    @property
    def module(self) -> DreamBooth:
        assert isinstance(self.lightning_module, DreamBooth)
        return self.lightning_module

    @property
    def data(self) -> DreamBoothDataModule:
        assert isinstance(self.datamodule, DreamBoothDataModule)
        return self.datamodule

    @property
    def parallel(self) -> Parallel:
        assert isinstance(self.strategy, Parallel)
        return self.strategy

    @cached_property
    def sizing(self) -> Sizing:
        return Sizing(self.module.model, self.data, self.settings)

    def evaluation(self) -> Evaluation:
        return Evaluation(self.module.model, self.module.sampling, self.data, self.settings)

    def asked_for(self, option: str) -> Any:
        """Gives one of Lightning's options as it was given, or None."""
        return self.asked["trainer"].get(option)

    def index_alone(self) -> None:
        """Finds the images and settles the run's length, for a look at a run that is not being trained."""
        needs = replace(self.module.data_needs(), ranks=OneRank())
        self.data.index(**vars(needs))
        self.module.preparation.settle_length(self.data)

    def warnings(self) -> list[str]:
        """Gives all of the run's warnings so far, as a report shows them."""
        places = [place for _, place in self.module.spec.locations() if os.path.exists(os.path.expanduser(place))]
        for owner in (self.data, *(self.data.subjects or ())):
            places += filter(None, (owner.instance_data, owner.class_data, owner.mask_data))
            places += as_list(owner.reference_data)
        places += [self.run.name, *map(os.path.abspath, [*places, self.run.name])]
        return list(dict.fromkeys([*self.earlier_warnings, *told.warnings(places)]))

    def grid_rows(self) -> int:
        shown = self.evaluation().samples
        return 1 + self.data.has_prior if shown.in_force().prompts is None else len(shown.rows)

    def grid_pace(self, resolved: SampleSettings | None = None) -> grids.Pace:
        """`resolved` are the `samples` keys as another machine would fill them in."""
        asked = self.settings.samples
        resolved = resolved or self.module.sampling.resolved_samples(asked)
        sampler = self.module.sampling.sampler(asked)
        rows = self.grid_rows()
        passes = rows * (1 + sampler.family.needs_negative(sampler.guidance_scale))
        trained_images = self.data.global_batch_size * (1 + self.data.has_prior)
        return grids.pace(asked, resolved, passes, self.max_steps, trained_images, bool(self.module.spec.lora))

    def write_report_page(self, evaluation: Evaluation, state: report.State = "finished") -> None:
        facts = report.Facts(self.global_step, self.seconds, self.warnings(), state, self.origin, self.changes)
        evaluation.write_report_page(self.run, facts)

    def spend(self, seconds: Mapping[str, float]) -> None:
        for activity, spent in seconds.items():
            self.seconds[activity] += spent

    @property
    def users_callbacks(self) -> list[Callback]:
        """The callbacks that are not the package's own. `max_time` counts each start anew, so its Timer is left out."""
        others = [one for one in self.callbacks if not type(one).__module__.startswith("lit_dreambooth.")]
        return [one for one in others if not isinstance(one, Timer)]

    @property
    def wants_loss_at_once(self) -> bool:
        """Whether any code may read a step's loss as the step ends. Otherwise no rank waits for the others' shares."""
        return bool(self.users_callbacks or self.module.class_path or self.module.updater.monitor)
