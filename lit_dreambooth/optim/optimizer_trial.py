"""A short run of an optimizer on small stand-ins for the weights, to refuse at start-up one that cannot work."""

import io
import json
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lit_dreambooth.errors import UserError
from lit_dreambooth.optim import optimizer_state
from lit_dreambooth.optim.ema import MovingAverage
from lit_dreambooth.optim.optimizers import OptimizerSpec, needs_closure
from lit_dreambooth.parallel.strategy import SingleDevice
from lit_dreambooth.storage import tensorfile

# Some optimizers stand still for their first few steps, and some do a thing at every fifth or sixth step.
STEPS_BEFORE_STOP = 7
STEPS = 14
LONGEST_SIDE = 96
ROUNDING = 1e-3
"""A resumed run may end this far from an undisturbed one, as a share of how far the weights moved."""
_SHRINK = 100
"""Random weights and gradients are divided by this, to be about as small as real ones."""


class _TrialRun:
    """A trial run has an optimizer and weights of its own."""

    def __init__(self, trial: "Trial") -> None:
        self.name = trial.choice.name
        generator = torch.Generator().manual_seed(0)
        self.weights = {
            name: nn.Parameter(torch.randn(shape, generator=generator).div(_SHRINK).to(trial.device))
            for name, shape in trial.small_shapes().items()
        }
        self.slopes = [torch.randn(weight.shape, generator=generator) for weight in self.weights.values()]
        self.optimizer: Any = trial.choice.build_for(self.weights, trial.rates)
        self.average = MovingAverage(self.optimizer, trial.ema_decay) if trial.ema_decay else None
        self.strategy = SingleDevice(trial.device)
        self.strategy.optimizers = [self.optimizer]

    def train(self, steps: range) -> None:
        for step in steps:
            torch.manual_seed(step)
            for weight, slope in zip(self.weights.values(), self.slopes, strict=True):
                weight.grad = (slope + torch.randn_like(slope)).div(_SHRINK).to(weight.device)
            self._step()

    def _step(self) -> None:
        """Lightning hands over a closure that computes nothing, since the gradients are there already."""
        calls: list[None] = []
        self.optimizer.step(closure=lambda: calls.append(None))
        if len(calls) > 1:
            raise needs_closure(self.name)

    def hand_over(self, other: "_TrialRun") -> None:
        """Resumes the other run from this one's state, through the files of a checkpoint."""
        sections, facts = optimizer_state.collect(self.weights, self.strategy)
        for name, tensors in sections.items():
            file = io.BytesIO()
            tensorfile.write(file, tensors)
            sections[name], _ = tensorfile.read(lambda file=file: io.BytesIO(file.getvalue()))  # type: ignore[misc]
        for name, weight in other.weights.items():
            weight.detach().copy_(sections["weights"][name].load())
        optimizer_state.restore(other.weights, other.strategy, sections, json.loads(json.dumps(facts)))

    def flat_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self.weights.values()])


@dataclass(frozen=True)
class Trial:
    choice: OptimizerSpec
    shapes: Mapping[str, Sequence[int]]
    """These are the shapes of the trained weights, by their names in the network."""
    rates: Mapping[str, float]
    """Each component has its own learning rate."""
    ema_decay: float | None
    device: torch.device
    must_resume_exactly: bool = True

    def small_shapes(self) -> dict[str, list[int]]:
        """Gives one shape for each component and number of axes, since some optimizers take only matrices."""
        return {
            f"{name.partition('.')[0]}.{len(shape)}d": [min(side, LONGEST_SIDE) for side in shape]
            for name, shape in self.shapes.items()
        }

    def check(self) -> None:
        """Raises a UserError with the cause, unless the optimizer trains and resumes."""
        error = self._failure()
        if error is None:
            return
        rate = next(iter(self.rates.values()))
        equal_rates = dict.fromkeys(self.rates, rate)
        if self.rates != equal_rates and replace(self, rates=equal_rates)._failure() is None:
            raise UserError(
                f"{self.choice.name} takes one rate for all weights. Set model.text_encoder_learning_rate to {rate:g}."
            ) from error
        if isinstance(error, UserError):
            raise error
        raise UserError(
            f"model.optimizer: {self.choice.name} fails in a trial step on {self.device} ({type(error).__name__}: "
            f"{error}). Correct model.optimizer_args, or choose another optimizer, such as adamw."
        ) from error

    def _failure(self) -> Exception | None:
        # The real optimizer prints and warns all the same things.
        with torch.random.fork_rng(devices=[]), redirect_stdout(None), warnings.catch_warnings(action="ignore"):
            try:
                self._train_and_resume()
            except Exception as error:
                return error
        return None

    def _train_and_resume(self) -> None:
        name = self.choice.name
        whole = _TrialRun(self)
        if whole.optimizer.defaults.get("fused") and not getattr(whole.optimizer, "_step_supports_amp_scaling", False):
            raise UserError(
                f"model.optimizer: the fused step of {name} does not divide gradients as torch's does, so they would "
                "not be clipped. Add fused: false to model.optimizer_args."
            )
        start = whole.flat_weights()
        whole.train(range(STEPS))
        moved = (whole.flat_weights() - start).norm()
        if moved == 0 and max(self.rates.values()) > 0:
            raise UserError(
                f"model.optimizer: {name} changed no weight in {STEPS} trial steps. Correct model.optimizer_args, or "
                "raise model.learning_rate."
            )
        if self.must_resume_exactly and self._resumes_apart_from(whole) > ROUNDING * moved:
            raise UserError(
                f"model.optimizer: {name} keeps state that a checkpoint cannot hold, so a resumed run would train "
                "another model. Choose another optimizer, such as adamw."
            )

    def _resumes_apart_from(self, whole: _TrialRun) -> float:
        """Gives how far from that run a stopped and resumed one ends."""
        stopped = _TrialRun(self)
        stopped.train(range(STEPS_BEFORE_STOP))
        resumed = _TrialRun(self)
        try:
            stopped.hand_over(resumed)
            resumed.train(range(STEPS_BEFORE_STOP, STEPS))
        except Exception:  # These steps did not fail in the undisturbed run, so some of the state was lost.
            return math.inf
        return float((resumed.flat_weights() - whole.flat_weights()).norm())
