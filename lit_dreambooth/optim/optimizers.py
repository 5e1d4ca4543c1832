"""The optimizers by name, their default rates, and the learning-rate schedules."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from lit_dreambooth.errors import UserError
from lit_dreambooth.optim.chunked.optimizer import ChunkedOptimizer
from lit_dreambooth.optim.eval_weights import has_eval_weights
from lit_dreambooth.optim.piecewise import Piecewise
from lit_dreambooth.settings.model import Schedule
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.loras.layers import UP

UP_GROUP = "+up"
"""After a component's name, this names the group of its LoRA's up matrices."""
_FP32_BYTES = 4
_SGD_RATE_FACTOR = 500
"""SGD does not divide by the gradients' size, so its default rate is this many times Adam's."""


@dataclass(frozen=True)
class Kind:
    class_path: str
    arguments: dict[str, Any] = field(default_factory=dict)
    state_bytes: float = 8
    """The optimizer keeps this many bytes for each trained weight."""
    elementwise: bool = False
    """This says that a weight's update depends on that weight alone, and so is the same on any shard or layout."""
    normalises: bool = False
    """This says that it divides by the gradients' size, as Adam does, and takes its step size from the rate."""
    rate: Callable[[float], float] = lambda adam_rate: adam_rate
    """This gives the default learning rate from the one that suits Adam."""
    finds_rate: bool = False
    """This says that it estimates the step size itself, and the learning rate only multiplies that."""
    is_schedule_free: bool = False
    """This says that its result is an average, and not the weights that it takes gradients at."""
    chunked_path: str | None = None
    """This subclass takes the class's place on a GPU."""


_CHUNKED = "lit_dreambooth.optim.chunked"
KINDS = {
    "adamw": Kind("torch.optim.AdamW", {"fused": True}, elementwise=True, normalises=True),
    "adamw8bit": Kind(
        "bitsandbytes.optim.AdamW8bit", state_bytes=2.1, normalises=True, chunked_path=f"{_CHUNKED}.adamw8bit.AdamW8bit"
    ),
    "adafactor": Kind(
        "transformers.optimization.Adafactor",
        {"scale_parameter": False, "relative_step": False},
        normalises=True,
        chunked_path=f"{_CHUNKED}.adafactor.Adafactor",
    ),
    "prodigy": Kind(
        "prodigyopt.Prodigy",
        {"weight_decay": 0.01, "use_bias_correction": True, "safeguard_warmup": True},
        state_bytes=16,
        rate=lambda _: 1.0,
        finds_rate=True,
        chunked_path=f"{_CHUNKED}.prodigy.Prodigy",
    ),
    "sgd": Kind(
        "torch.optim.SGD",
        {"fused": True},
        state_bytes=0,
        elementwise=True,
        rate=lambda adam_rate: _SGD_RATE_FACTOR * adam_rate,
    ),
}
OTHER_ELEMENTWISE = ("Adam", "AdamW", "SGD", "RMSprop", "Adamax", "NAdam", "RAdam", "Adadelta")
INSTALL = {
    "bitsandbytes": "Install the 8bit extra: pip install '.[8bit]' in the checkout.",
    "prodigyplus": "Check the class path, and install its package: pip install prodigy-plus-schedule-free.",
}
_AS_BUILT: WeakKeyDictionary[Optimizer, dict[str, Any]] = WeakKeyDictionary()


def attributes_in_use(optimizer: Optimizer) -> dict[str, Any]:
    """Gives its attributes, but for the constants that it was built with, such as the rank of this process."""
    built = _AS_BUILT.get(optimizer, {})
    in_use = {}
    for name, value in vars(optimizer).items():
        is_constant = isinstance(value, int | float | str) and value is built.get(name)
        if not is_constant:
            in_use[name] = value
    return in_use


def _package_of(path: str) -> str:
    return path.partition(".")[0]


def is_well_known(optimizer: type) -> bool:
    """Says whether it is from a named optimizer's package. Those draw no random numbers and have no hidden state."""
    packages = {_package_of(kind.class_path) for kind in KINDS.values()}
    return issubclass(optimizer, ChunkedOptimizer | Piecewise) or _package_of(optimizer.__module__) in packages


def _start_momentum(optimizer: Optimizer, *_: Any) -> None:
    """Fused SGD fills its buffers in its first step, and would leave them unset if it skipped that one."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if weight.grad is not None and "momentum_buffer" not in optimizer.state[weight]:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)


def needs_closure(name: str) -> UserError:
    return UserError(
        f"model.optimizer: {name} computes the loss itself through a closure, and here a step's gradients are "
        "computed once, before the optimizer is called. Choose another optimizer, such as adamw."
    )


def _import_class(class_path: str) -> type[Optimizer]:
    owner, _, name = class_path.rpartition(".")
    try:
        found = getattr(import_module(owner), name)
    except Exception as error:  # A module's own code can raise anything.
        fix = INSTALL.get(_package_of(class_path), "Check the class path, and install its package.")
        raise UserError(f"model.optimizer: cannot import {class_path} ({error}). {fix}") from error
    if not (inspect.isclass(found) and issubclass(found, Optimizer)):
        raise UserError(f"model.optimizer: {class_path} is no torch optimizer. Choose from {', '.join(KINDS)}.")
    closure = inspect.signature(found.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise needs_closure(class_path)
    return found


def _kind_of(class_path: str) -> Kind:
    """Tells what a class is like from its name, its signature and its methods."""
    owner, _, name = class_path.rpartition(".")
    is_torch = owner.startswith("torch.optim") and name in OTHER_ELEMENTWISE
    kind = Kind(class_path, elementwise=is_torch, normalises=is_torch and name not in ("SGD", "Adadelta"))
    try:
        found = _import_class(class_path)
    except UserError:  # It is raised again when the optimizer is built.
        return kind
    parameters = inspect.signature(found).parameters
    if "lr" in parameters and parameters["lr"].default == 1:
        kind = replace(kind, rate=lambda _: 1.0)
    # D-Adaptation, Prodigy and their offspring call their first estimate of the step size d0.
    return replace(kind, finds_rate="d0" in parameters, is_schedule_free=has_eval_weights(found))


class OptimizerSpec:
    """This is `model.optimizer` with its arguments."""

    def __init__(self, optimizer: str | dict[str, Any], arguments: dict[str, Any] | None) -> None:
        given = dict(arguments or {})
        if isinstance(optimizer, dict):
            given = {**(optimizer.get("init_args") or {}), **given}
            optimizer = str(optimizer.get("class_path"))
        self.name = optimizer
        self.is_named = optimizer.lower() in KINDS
        """This is true for a name in `KINDS`, and false for a class path."""
        if "." not in optimizer and not self.is_named:
            raise UserError(f"model.optimizer: {optimizer} is unknown. Choose {', '.join(KINDS)}, or a class path.")
        if "lr" in given:
            raise UserError("The optimizer's arguments hold lr. Set model.learning_rate instead.")
        self.kind = KINDS[optimizer.lower()] if self.is_named else _kind_of(optimizer)
        self.arguments = {**self.kind.arguments, **given}
        # With dampening, a first step from a buffer of zeros is not torch's. The other two ask for another kernel.
        if self._is_sgd_with_momentum and any(map(given.get, ("dampening", "foreach", "differentiable"))):
            self.arguments["fused"] = False

    @property
    def _is_sgd_with_momentum(self) -> bool:
        return self.kind is KINDS["sgd"] and bool(self.arguments.get("momentum"))

    @property
    def needs_ranks_alike(self) -> bool:
        """Says whether ranks that train apart would differ in rate or average, which `sync: local` cannot merge."""
        return self.kind.finds_rate or self.kind.is_schedule_free

    @property
    def is_tensorwise(self) -> bool:
        """Says whether a tensor's update is known to depend on that tensor alone."""
        return self.kind.elementwise or (self.is_named and not self.kind.finds_rate)

    def state_bytes(self, shapes: Sequence[Sequence[int]]) -> float:
        """Returns the bytes of state for each trained weight, on average."""
        if self.kind is not KINDS["adafactor"]:
            return self.kind.state_bytes
        # It keeps sums along a tensor's last two axes: next to nothing for a matrix, two thirds of a 3 x 3 kernel.
        kept = sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)
        return _FP32_BYTES * kept / sum(map(math.prod, shapes))

    def load_class(self) -> type[Optimizer]:
        return _import_class(self.kind.class_path)

    def _class_on(self, device: torch.device) -> Any:
        """A CPU has no waits and no launches to save, so there the library's step is the cheaper one."""
        if self.kind.chunked_path and gpu.is_gpu(device):
            chunked: Any = _import_class(self.kind.chunked_path)
            if chunked.takes(self.arguments):
                return chunked
        return self.load_class()

    def build(self, groups: list[dict[str, Any]]) -> Optimizer:
        """Gives an optimizer that is ready to step."""
        kind = self.load_class()
        groups = [{**group, "params": list(group["params"])} for group in groups]
        device = groups[0]["params"][0].device
        try:
            with redirect_stdout(None):  # Prodigy prints.
                # With relative steps Adafactor sets its own rate, and refuses to be given one.
                rate = None if self.arguments.get("relative_step") else groups[0]["lr"]
                optimizer = self._class_on(device)(groups, lr=rate, **self.arguments)
                if self.kind.is_schedule_free:
                    optimizer.train()
        except Exception as error:
            known = [name for name in inspect.signature(kind).parameters if name not in ("params", "lr")]
            raise UserError(
                f"model.optimizer: {self.name} refuses its arguments or the weights ({error}). Correct "
                f"model.optimizer_args, or choose another optimizer. It takes {', '.join(known)}."
            ) from error
        if self._is_sgd_with_momentum and self.arguments["fused"]:
            optimizer.register_step_pre_hook(_start_momentum)
        _AS_BUILT[optimizer] = dict(vars(optimizer))
        return optimizer

    def build_for(
        self, weights: Mapping[str, nn.Parameter], rates: Mapping[str, float], piecewise_seed: int | None = None
    ) -> Optimizer:
        """Makes a group for each component, which is the first part of a weight's name, at that component's rate.

        Up matrices have groups of their own if `rates` names those. With `piecewise_seed`, the optimizer is a
        `Piecewise` that rounds by that seed.
        """

        def group_of(name: str) -> str:
            component = name.partition(".")[0]
            return component + UP_GROUP if name.endswith(UP) and component + UP_GROUP in rates else component

        groups = []
        for group, rate in rates.items():
            own = [weight for name, weight in weights.items() if group_of(name) == group]
            if own:
                groups.append({"name": group, "params": own, "lr": rate, "full_lr": rate})
        return self.build(groups) if piecewise_seed is None else Piecewise(groups, self.build, piecewise_seed)


def schedule_factor(schedule: Schedule, step: int, warmup: int, total: int, cycles: int, power: float) -> float:
    """Returns the share of the full rate at a step counted from 0. No step of the warm-up is wasted at rate 0."""
    if step < warmup:
        return (step + 1) / warmup
    done = (step - warmup) / max(1, total - warmup)
    if schedule == "linear":
        return 1 - done
    if schedule == "polynomial":
        return float((1 - done) ** power)
    if schedule in ("cosine", "cosine_with_restarts"):
        cycles_done = done if schedule == "cosine" else done * cycles
        return (1 + math.cos(math.pi * (cycles_done % 1))) / 2
    return 1.0
