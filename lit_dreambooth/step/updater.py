"""The end of a step: the learning rate, and the optimizer's update."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lit_dreambooth.errors import UserError
from lit_dreambooth.model import lightning_checkpoint
from lit_dreambooth.model.model import Model
from lit_dreambooth.optim.ema import MovingAverage
from lit_dreambooth.optim.optimizers import is_well_known
from lit_dreambooth.optim.piecewise import Piecewise
from lit_dreambooth.optim.schedules import RateSchedule
from lit_dreambooth.step.seeding import OPTIMIZER_STREAM, seed_torch


class Updater:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.monitored: list[float] = []
        """What a ReduceLROnPlateau has been told so far."""
        self.saved: dict[str, Any] | None = None
        """The next optimizer takes its state from this part of a .ckpt."""
        self._schedule: RateSchedule | None = None
        self._average: MovingAverage | None = None
        self._piecewise: Piecewise | None = None

    def build_optimizer(self) -> Optimizer:
        model = self._model
        spec = model.spec
        piecewise_seed = model.seed if spec.memory_plan.is_piecewise else None
        optimizer = spec.optimizer_choice.build_for(model.network.trained(), spec.rates(), piecewise_seed)
        self._piecewise = optimizer if isinstance(optimizer, Piecewise) else None
        self._average = MovingAverage(optimizer, model.keys.ema_decay) if model.keys.ema_decay else None
        self._schedule = spec.schedule_choice.start(optimizer)
        if model.stock_adapter:
            model.stock_adapter.optimizers = [optimizer]
        if self.saved:
            lightning_checkpoint.restore_optimizer(self.saved, model.network, model.parallel)
            self.saved = None
        else:
            self.monitored = []
        return optimizer

    def _set_rates(self, number: int) -> None:
        model = self._model
        if self._schedule is None:
            raise UserError("configure_optimizers was replaced. Set model.optimizer and model.lr_schedule instead.")
        scale = model.parallel.rate_factor if model.spec.optimizer_choice.kind.normalises else 1.0
        self._schedule.apply(number, model.trainer.max_steps, scale, self.monitored)

    def set_next_rates(self) -> None:
        """LearningRateMonitor reads a step's rates before any hook of the module's is called for that step."""
        trainer = self._model.trainer
        if trainer.global_step != trainer.max_steps:
            self._set_rates(trainer.global_step)

    @property
    def monitor(self) -> str | None:
        """The metric that the learning rate follows, once the optimizer is built."""
        return self._schedule.monitor if self._schedule else None

    def follow_monitor(self, after_validation: bool) -> None:
        """A ReduceLROnPlateau gets a `val/` metric after each validation, and any other after each epoch."""
        monitor = self.monitor
        if monitor and monitor.startswith("val/") == after_validation:
            metrics = self._model.trainer.callback_metrics
            if monitor not in metrics:
                raise UserError(f"model.lr_schedule monitors {monitor}, which is not one of {', '.join(metrics)}.")
            self.monitored.append(self._model.parallel.ranks.first(lambda: float(metrics[monitor])))

    def in_last_pass(self, number: int) -> AbstractContextManager[None]:
        """With `model.step_in_backward`, each weight is updated inside it, as soon as its gradient is whole."""
        if self._piecewise is None or not self._model.spec.memory_plan.step_in_backward:
            return nullcontext()
        self._piecewise.number = number
        self._set_rates(number)
        return self._piecewise.in_backward()

    @property
    def has_begun(self) -> bool:
        """Some weights have been updated in this step's backward pass, so its passes cannot be run again."""
        return bool(self._piecewise and self._piecewise.stepped_norms)

    def step(self, number: int, optimizer: Any, **for_graphs: Any) -> Tensor:
        """Steps Lightning's wrapper of the optimizer, and gives the gradient's norm."""
        model = self._model
        self._set_rates(number)
        if self._piecewise:
            self._piecewise.number = number
        if self._average:
            self._average.step = number
        if not is_well_known(type(model.parallel.optimizer)):
            # If it draws random numbers, they must be the same on every rank and after a resume.
            seed_torch(model.seed, number, OPTIMIZER_STREAM)
        model.note_step(number + 1)
        norm: Tensor = optimizer.step(max_norm=model.keys.max_grad_norm, **for_graphs)
        return norm
