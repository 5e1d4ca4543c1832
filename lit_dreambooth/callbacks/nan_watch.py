"""Stops a run that has diverged, and keeps it from ending as a success."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.errors import RunError
from lit_dreambooth.job import places
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.run import checkpoint
from lit_dreambooth.storage.tensorfile import Lazy

LASTING_LOSS = 5
# fp16 finds its loss scale by halving it after each overflow, which can take 16 steps.
LASTING_GRADIENT = 25
USUAL_OVERFLOWS = 4
"""As many steps in a row may overflow in a sound fp16 run, once it has found its loss scale."""
EXPLODED = 1000
"""A loss of this many times the first one is as bad as NaN. An untrained model's loss is about 1."""
LARGEST_WEIGHT = torch.finfo(torch.float16).max


class NanWatch:
    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer
        self.bad_losses = 0
        self.bad_gradients = 0
        self.skipped_steps = 0
        """How many steps of the whole run had a bad gradient."""
        self._step = 0
        self._first_loss: float | None = None

    def state(self) -> dict[str, Any]:
        """A checkpoint keeps this, or each restart would count from 0 until the run had no steps left."""
        return {
            "bad_gradients": self.bad_gradients,
            "skipped_steps": self.skipped_steps,
            "first_loss": self._first_loss,
        }

    def restore(self, saved: checkpoint.Checkpoint) -> None:
        state = saved.manifest.get("divergence", self.state())
        self._step = saved.step
        self.bad_gradients = state["bad_gradients"]
        self.skipped_steps = state["skipped_steps"]
        self._first_loss = state["first_loss"]

    def read(self, row: Row) -> None:
        self._step = row.step
        if self._first_loss is None and math.isfinite(row.loss):
            self._first_loss = row.loss
        is_sound = row.loss < EXPLODED * max(self._first_loss or 0.0, 1.0)
        self.bad_losses = 0 if is_sound else self.bad_losses + 1
        self.bad_gradients = 0 if math.isfinite(row.grad_norm) else self.bad_gradients + 1
        if self.bad_gradients:
            self.skipped_steps += 1
        if self.bad_losses >= LASTING_LOSS or self.bad_gradients >= LASTING_GRADIENT:
            raise self.error()

    @property
    def _is_fp16(self) -> bool:
        return self.trainer.precision == "16-mixed"

    @property
    def is_suspect(self) -> bool:
        """Says whether the newest steps look like those of a run that has diverged."""
        return bool(self.bad_losses) or self.bad_gradients > (USUAL_OVERFLOWS if self._is_fp16 else 0)

    def check_end(self) -> None:
        """A step with a bad gradient is skipped, so a run that had few others has not been trained."""
        if self.is_suspect or self.bad_gradients == self._step > 0:
            raise self.error()
        excused = LASTING_GRADIENT if self._is_fp16 else 0
        if self.skipped_steps - excused > self._step / 2:
            raise self._diverged(f"the gradient was NaN in {self.skipped_steps:,} of {self._step:,} steps")

    def checked(self, weights: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Gives weights that raise an error as they load if they have exploded. No loss shows the last update."""

        def load(name: str) -> Tensor:
            weight = weights[name].load()
            if not weight.abs().max() <= LARGEST_WEIGHT:
                raise self._diverged(f"{name} is NaN or huge")
            return weight

        return {name: Lazy(lazy.shape, lazy.dtype, partial(load, name)) for name, lazy in weights.items()}

    @property
    def _rate(self) -> float:
        return float(self.trainer.module.resolved()["learning_rate"])

    def _lower_rates(self) -> str:
        """A resume must keep its rates, and the checkpoints may hold diverged weights. So the fix is a new run."""
        trainer = self.trainer
        family = trainer.module.family
        usual = trainer.module.spec.optimizer_choice.kind.rate(
            family.lora_learning_rate if trainer.module.spec.lora else family.full_learning_rate
        )
        flags = [f"--model.learning_rate {min(usual, self._rate / 10):.3g}"]
        if trainer.module.train_text_encoder:
            flags.append("--model.text_encoder_learning_rate null")
        return " ".join([*flags, f"--output_dir {places.another_output_dir(trainer.run)}"])

    def _diverged(self, sign: str, from_the_start: bool = False) -> RunError:
        model = self.trainer.module
        causes = []
        if self._is_fp16:
            causes.append("fp16 overflows: set trainer.precision to bf16-mixed or 32-true")
        if from_the_start:
            files = "model.base or model.lora_init" if model.lora_init else "model.base"
            causes.append(f"{files} holds NaN: download it again")
        else:
            causes.append(f"model.learning_rate ({self._rate:g}) is too high: start again with {self._lower_rates()}")
        return RunError(f"The run has diverged, and no model was written: {sign}. Most likely {'; or '.join(causes)}.")

    def error(self) -> RunError:
        first = self._step - max(self.bad_losses, self.bad_gradients) + 1
        what = "loss has been NaN or huge" if self.bad_losses >= self.bad_gradients else "gradient has been NaN"
        return self._diverged(f"the {what} since step {first}", from_the_start=first <= 1)
