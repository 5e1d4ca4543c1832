"""What comes before a first step: the memory plan, the run's length, and the encoded data."""

import logging

from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.model import checks, trainer_checks
from lit_dreambooth.model.model import Model
from lit_dreambooth.parallel import internals
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.planning import choosing, splitting
from lit_dreambooth.planning.choosing import Choice
from lit_dreambooth.planning.planner import sizing_of
from lit_dreambooth.settings import DEFAULT_STEPS
from lit_dreambooth.system import gpu

log = logging.getLogger(__name__)

HOW_TO_FORK = "To start from these weights, fit what load_from_checkpoint gives."


class Preparation:
    """Each part is done once, so a run's callback may ask for it before the module does."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.memory_choice: Choice | None = None
        """What was chosen for the keys that are `auto`, and its price."""
        self._planned_for: tuple[Parallel, DreamBoothDataModule] | None = None
        self._split_for: tuple[Parallel, DreamBoothDataModule] | None = None
        self._spread_for: tuple[Parallel, DreamBoothDataModule] | None = None
        self._given_max_steps: int | None = None

    def setup(self, stage: str) -> None:
        """Encodes the data before the denoiser loads, since the text encoders may not fit beside it."""
        model = self._model
        if model.stock_adapter:
            trainer_checks.check(model.trainer)
            checks.check_keys(model)
            checks.check_layout(model)
            if stage == "fit" and model.spec.trained_with:
                checks.warn_stored_run(model, HOW_TO_FORK)
            elif stage == "fit":
                checks.refuse(checks.doubts_of(model))
            model.stock_adapter.take_over_precision()
        elif stage != "fit" and model.parallel.shards_optimizer:
            raise UserError(
                f"trainer.{stage} cannot run under {model.parallel.label}. Call model.generate on all ranks, or open "
                "the run with load_run."
            )
        if stage == "predict":
            return

        data = model.data
        if data is None:
            raise UserError(
                f"DreamBooth needs our datamodule, as in trainer.{stage}(model, DreamBoothDataModule(...))."
            )
        if not data.is_indexed:
            raise UserError(f"{type(data).__name__}.setup has indexed nothing. It must call super().setup(stage).")
        self.spread(data)
        if stage == "fit":
            self.settle_length(data)
        self.encode_for(stage, data, model.trainer.global_step)
        if stage == "fit" and model.stock_adapter:
            data.say_repeated_faults(HOW_TO_FORK)

    def teardown(self) -> None:
        model = self._model
        if model.stock_adapter:
            model.stock_adapter.hand_back_precision()
            if self._given_max_steps is not None:  # The script may raise max_epochs, and fit again.
                internals.set_max_steps(model.trainer, self._given_max_steps)
        self._given_max_steps = None
        gpu.lift_cap(model.parallel.root_device)

    def plan_memory(self, data: DreamBoothDataModule) -> None:
        """Chooses the memory keys that are `auto`, unless they are chosen for this Trainer already."""
        model = self._model
        keys = model.spec.keys_to_plan
        gpu.cap_allocator(model.parallel.root_device)
        if self._split_for != (model.parallel, data):  # A share of an image takes less memory.
            splitting.settle(sizing_of(model, data))
            self._split_for = (model.parallel, data)
        # A network that is loaded keeps the form that it has.
        if keys and self._planned_for != (model.parallel, data) and model.loaded_by is None:
            self.memory_choice = choosing.for_training(sizing_of(model, data))
            model.spec.follow(self.memory_choice.plan)
            self._planned_for = (model.parallel, data)
            if model.stock_adapter:  # A run says them in its summary.
                for line in self.memory_choice.lines(keys):
                    log.info(line)

    def spread(self, data: DreamBoothDataModule) -> None:
        """Spreads the data's steps over this Trainer's devices, unless they are spread over them already."""
        model = self._model
        if self._spread_for != (model.parallel, data):
            self.plan_memory(data)
            sizing = sizing_of(model, data)
            sizing.spread_steps()
            model.family.calls_every_block = data.has_references and model.parallel.gathers_weights
            model.frozen.decodes_in_tiles = sizing.decodes_in_tiles()
            self._spread_for = (model.parallel, data)

    def settle_length(self, data: DreamBoothDataModule) -> None:
        """Turns the Trainer's max_epochs into max_steps. An epoch need not end at the end of a step."""
        trainer = self._model.trainer
        spec = self._model.spec
        if self._given_max_steps is None:
            self._given_max_steps = trainer.max_steps
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if (trainer.max_epochs or -1) > 0:
            limits.append(data.steps_for_epochs(trainer.max_epochs or 0))
        schedule = spec.schedule_choice
        if limits:
            internals.set_max_steps(trainer, min(limits))
            schedule.check(spec.optimizer_choice, list(spec.rates().values()), trainer.max_steps)
        elif schedule.depends_on_length:
            raise UserError(f"model.lr_schedule {schedule.name} needs the run's length. Give the Trainer max_steps.")

    def encode_steps(self, data: DreamBoothDataModule, first_step: int) -> None:
        """Has the data encoded for the steps from that one on, unless it is already."""
        model = self._model
        last_step = model.trainer.max_steps if model.trainer.max_steps >= 0 else first_step + DEFAULT_STEPS
        if not data.is_prepared_for(model.frozen, last_step):
            ranks = model.parallel.ranks
            data.prepare(base=model.frozen, ranks=ranks, first_step=first_step, last_step=max(first_step, last_step))
        model.note_training(data)

    def encode_for(self, stage: str, data: DreamBoothDataModule, first_step: int) -> None:
        model = self._model
        if stage == "fit":
            self.encode_steps(data, first_step)
        if stage != "fit" or model.trainer.enable_validation:
            data.prepare_validation(model.frozen)
        model.release_frozen()
