"""The learning rate of each step: a warm-up, and then a schedule by name or a scheduler by class path."""

import inspect
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_dreambooth.errors import UserError
from lit_dreambooth.optim.optimizers import OptimizerSpec, schedule_factor
from lit_dreambooth.settings.model import SCHEDULES, ModelKeys

DEFAULT_MONITOR = "train/loss"
MOST_TRIED_STEPS = 100_000


def _import(class_path: str) -> Any:
    owner, _, name = class_path.rpartition(".")
    try:
        return getattr(import_module(owner), name)
    except Exception as error:  # A module's own code can raise anything.
        raise UserError(f"model.lr_schedule: cannot import {class_path} ({error}). Check the class path.") from error


def _argument(name: str, value: Any, optimizer: Optimizer) -> Any:
    """An argument may be another scheduler, as SequentialLR's are, or a function's path, as LambdaLR's is."""
    if isinstance(value, list):
        return [_argument(name, one, optimizer) for one in value]
    if isinstance(value, dict) and "class_path" in value:
        return _build(value["class_path"], value.get("init_args") or {}, optimizer)
    if isinstance(value, str) and name in ("lr_lambda", "scale_fn"):
        return _import(value)
    return value


def _build(class_path: str, arguments: dict[str, Any], optimizer: Optimizer) -> Any:
    make = _import(class_path)
    built = {name: _argument(name, value, optimizer) for name, value in arguments.items()}
    try:
        parameters = inspect.signature(make).parameters
        if "monitor" not in parameters:
            built.pop("monitor", None)
        scheduler = make(optimizer=optimizer, **built) if "optimizer" in parameters else make(optimizer, **built)
    except Exception as error:
        raise UserError(
            f"model.lr_schedule: {class_path} refuses its arguments ({error}). Correct model.lr_schedule_args."
        ) from error
    if not isinstance(scheduler, LRScheduler):
        raise UserError(f"model.lr_schedule: {class_path} is no torch LRScheduler. Choose from {', '.join(SCHEDULES)}.")
    return scheduler


class ScheduleSpec:
    """`model.lr_schedule` with its arguments."""

    def __init__(self, keys: ModelKeys) -> None:
        self._keys = keys
        self.arguments = dict(keys.lr_schedule_args or {})
        if isinstance(keys.lr_schedule, dict):
            self.arguments = {**(keys.lr_schedule.get("init_args") or {}), **self.arguments}
            self.name = str(keys.lr_schedule.get("class_path"))
        else:
            self.name = keys.lr_schedule
        self.is_named = self.name in SCHEDULES
        if self.is_named and self.arguments:
            raise UserError(f"model.lr_schedule_args is for a scheduler's class, and {self.name} is none. Remove it.")

    @property
    def depends_on_length(self) -> bool:
        return self.is_named and bool(self._keys.warmup_share or not self.name.startswith("constant"))

    @property
    def monitor(self) -> str | None:
        """The metric that a ReduceLROnPlateau follows."""
        kind = None if self.is_named else _import(self.name)
        if inspect.isclass(kind) and issubclass(kind, ReduceLROnPlateau):
            return str(self.arguments.get("monitor", DEFAULT_MONITOR))
        return None

    def warmup_steps(self, total: int) -> int:
        share = self._keys.warmup_share
        return self._keys.warmup_steps if share is None or not self.is_named else round(share * total)

    def factor(self, step: int, total: int) -> float:
        """Gives the share of the full rate, or of a scheduler's rate, at a step counted from 0."""
        keys = self._keys
        name: Any = self.name if self.is_named else "constant"
        return schedule_factor(name, step, self.warmup_steps(total), total, keys.lr_cycles, keys.lr_power)

    def start(self, optimizer: Optimizer) -> "RateSchedule":
        scheduler = None if self.is_named else _build(self.name, self.arguments, optimizer)
        return RateSchedule(self, optimizer, scheduler, self._keys.warmup_steps)

    def check(self, optimizer: OptimizerSpec, rates: Sequence[float], total: int) -> None:
        """Runs a scheduler through the run's steps, since some fail only at a late one."""
        if self.is_named:
            return
        groups = [{"params": [torch.zeros(2, 2, requires_grad=True)], "lr": rate, "full_lr": rate} for rate in rates]
        schedule = self.start(optimizer.build(groups))
        try:
            schedule.apply(min(total, MOST_TRIED_STEPS) - 1, total)
        except Exception as error:
            raise UserError(
                f"model.lr_schedule: {self.name} fails within the run's {total:,} steps ({error}). Correct "
                "model.lr_schedule_args, which count optimizer steps."
            ) from error


class RateSchedule:
    """A scheduler is run from its start up to the step that is asked for, so a resume needs none of its state."""

    def __init__(self, spec: ScheduleSpec, optimizer: Optimizer, scheduler: Any, warmup_steps: int) -> None:
        self.monitor = spec.monitor
        self._spec = spec
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._warmup_steps = warmup_steps
        self._made = 0
        self._rates = [group["lr"] for group in optimizer.param_groups]

    def apply(self, step: int, total: int, scale: float = 1.0, monitored: Sequence[float] = ()) -> None:
        """Sets the optimizer's rates for that step. `monitored` holds each value of `monitor` so far."""
        if self._scheduler is not None:
            self._advance(step, monitored)
        factor = self._spec.factor(step, total) * scale
        for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
            group["lr"] = (group["full_lr"] if self._scheduler is None else rate) * factor

    def _advance(self, step: int, monitored: Sequence[float]) -> None:
        groups = self._optimizer.param_groups
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate  # Most schedulers compute a rate from the one before.
        due = len(monitored) if self.monitor else step - self._warmup_steps
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*optimizer\.step\(\)")  # After a resume it has made none.
            while self._made < due:
                if self.monitor:
                    self._scheduler.step(monitored[self._made])
                else:
                    self._scheduler.step()
                self._made += 1
        self._rates = [group["lr"] for group in groups]
