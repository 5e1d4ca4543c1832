"""Stops a run whose loss stays NaN."""

import math

from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.errors import RunError
from lit_dreambooth.job import Job

LASTING_LOSS = 5
# fp16 finds its loss scale by halving it after each overflow, which can take 16 steps.
LASTING_GRADIENT = 25


class NanWatch:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.bad_losses = self.bad_gradients = 0
        self._step = 0

    def read(self, row: Row) -> None:
        self._step = row.step
        self.bad_losses = 0 if math.isfinite(row.loss) else self.bad_losses + 1
        self.bad_gradients = 0 if math.isfinite(row.grad_norm) else self.bad_gradients + 1
        if self.bad_losses >= LASTING_LOSS or self.bad_gradients >= LASTING_GRADIENT:
            raise self.error()

    def error(self) -> RunError:
        what, since = ("loss", self.bad_losses) if self.bad_losses else ("gradient", self.bad_gradients)
        first = self._step - since + 1
        causes = []
        if self.job.config.trainer.precision == "16-mixed":
            causes.append("fp16 overflows: set trainer.precision to bf16-mixed or 32-true")
        if first > 1:
            causes.append(f"model.learning_rate ({self.job.config.model.learning_rate:g}) is too high: lower it")
        else:
            causes.append("model.base holds NaN: download it again")
        return RunError(
            f"The {what} has been NaN or infinite since step {first}, and nothing since was saved. "
            f"Most likely {'; or '.join(causes)}."
        )
