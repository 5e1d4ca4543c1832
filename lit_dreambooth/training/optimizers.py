"""The optimizers by name, their default rates, and the learning-rate schedules."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from torch.optim import Optimizer

from lit_dreambooth.errors import UserError

Schedule = Literal["constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"]


@dataclass(frozen=True)
class Kind:
    class_path: str
    arguments: dict[str, Any] = field(default_factory=dict)
    state_bytes: float = 8
    """For each trained weight."""
    elementwise: bool = False
    """Whether a weight's update depends on that weight alone, so that it is the same on any shard or layout."""
    normalises: bool = False
    """Whether it divides by the gradients' size, as Adam does, and takes its step size from the rate."""
    rate: Callable[[float], float] = lambda adam_rate: adam_rate


KINDS = {
    "adamw": Kind("torch.optim.AdamW", {"fused": True}, elementwise=True, normalises=True),
    "adamw8bit": Kind("bitsandbytes.optim.AdamW8bit", state_bytes=2.1, normalises=True),
    "adafactor": Kind(
        "transformers.optimization.Adafactor", {"scale_parameter": False, "relative_step": False}, normalises=True
    ),
    "prodigy": Kind(
        "prodigyopt.Prodigy",
        {"weight_decay": 0.01, "use_bias_correction": True, "safeguard_warmup": True},
        state_bytes=16,
        rate=lambda _: 1.0,
    ),
    "sgd": Kind("torch.optim.SGD", {"fused": True}, state_bytes=0, elementwise=True, rate=lambda rate: 500 * rate),
}
OTHER_ELEMENTWISE = ("Adam", "AdamW", "SGD", "RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta")


class Choice:
    """`model.optimizer` with its arguments."""

    def __init__(self, optimizer: str | dict[str, Any], arguments: dict[str, Any] | None) -> None:
        given = dict(arguments or {})
        if isinstance(optimizer, dict):
            given = {**optimizer.get("init_args", {}), **given}
            optimizer = str(optimizer.get("class_path"))
        self.name = optimizer
        if "." not in optimizer and optimizer.lower() not in KINDS:
            raise UserError(f"model.optimizer: {optimizer} is unknown. Choose {', '.join(KINDS)}, or a class path.")
        if "lr" in given:
            raise UserError("The optimizer's arguments hold lr. Set model.learning_rate instead.")
        owner, _, name = optimizer.rpartition(".")
        is_torch = owner.startswith("torch.optim") and name in OTHER_ELEMENTWISE
        other = Kind(optimizer, elementwise=is_torch, normalises=is_torch and name not in ("SGD", "Adadelta"))
        self.kind = KINDS.get(optimizer.lower(), other)
        self.arguments = {**self.kind.arguments, **given}
        if self.arguments.get("momentum") and self.kind is KINDS["sgd"]:
            self.arguments["fused"] = False  # A skipped first step would leave the fused kernel's buffer unset.

    def state_bytes(self, shapes: Sequence[Sequence[int]]) -> float:
        """For each trained weight, on average."""
        if self.kind is not KINDS["adafactor"]:
            return self.kind.state_bytes
        # It keeps sums along a tensor's last two axes: next to nothing for a matrix, two thirds of a 3 x 3 kernel.
        kept = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        return 4 * kept / sum(map(math.prod, shapes))

    def load_class(self) -> type[Optimizer]:
        owner, _, name = self.kind.class_path.rpartition(".")
        try:
            kind = getattr(import_module(owner), name)
        except (ImportError, AttributeError) as error:
            extra = "Install the 8bit extra: pip install '.[8bit]' in the checkout."
            fix = extra if owner.startswith("bitsandbytes") else "Check the class path, and install its package."
            raise UserError(f"model.optimizer: cannot import {self.kind.class_path} ({error}). {fix}") from error
        if not (inspect.isclass(kind) and issubclass(kind, Optimizer)):
            raise UserError(f"model.optimizer: {self.name} is no torch optimizer. Choose from {', '.join(KINDS)}.")
        return kind

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        kind: Any = self.load_class()
        try:
            with redirect_stdout(None):  # Prodigy prints.
                return kind(groups, lr=groups[0]["lr"], **self.arguments)
        except (TypeError, ValueError) as error:
            known = [name for name in inspect.signature(kind).parameters if name not in ("params", "lr")]
            raise UserError(f"model.optimizer_args: {error}. {self.name} takes {', '.join(known)}.") from error


def schedule_factor(schedule: Schedule, step: int, warmup: int, total: int, cycles: int, power: float) -> float:
    """The share of the full rate at a step counted from 0. No step of the warm-up is wasted at rate 0."""
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - warmup)
    if schedule in ("linear", "polynomial"):
        return float((1 - done) ** (power if schedule == "polynomial" else 1))
    if schedule in ("cosine", "cosine_with_restarts"):
        return (1 + math.cos(math.pi * (done * (1 if schedule == "cosine" else cycles) % 1))) / 2
    return 1.0
