"""metrics.csv, with each step once, and the same figures to the trainer's loggers."""

import os

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.job import Job
from lit_dreambooth.run import METRICS

LOG_EVERY = 10
COLUMNS = {
    "train/loss": "loss",
    "train/instance_loss": "instance_loss",
    "train/prior_loss": "prior_loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
}


class MetricsFile(Callback):
    """Lightning's CSVLogger deletes the old file on a resume."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._columns = ["step", *COLUMNS]
        self._lines: list[str] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        # Steps after the checkpoint will be made again, and a kill may have cut the last line.
        header, *old = (self.job.run.read(METRICS) or b"").decode(errors="replace").split("\n")[:-1] or [""]
        self._lines = [
            line for line in old if (step := line.split(",")[0]).isdigit() and int(step) <= trainer.global_step
        ]
        self._columns += header.split(",")[len(self._columns) :] if self._lines else []
        self._write_all()

    def _padded(self, line: str) -> str:
        return line + "," * (len(self._columns) - 1 - line.count(",")) + "\n"

    def _write_all(self) -> None:
        self.job.run.write(METRICS, "".join(map(self._padded, [",".join(self._columns), *self._lines])).encode())

    def _log(self, step: int, values: dict[str, float]) -> None:
        for logger in self.job.trainer.loggers:
            logger.log_metrics(values, step=step)

    def read(self, row: Row) -> None:
        trainer, run = self.job.trainer, self.job.run
        if not trainer.is_global_zero:
            return
        values = {column: getattr(row, name) for column, name in COLUMNS.items()}
        self._lines.append(",".join([str(row.step), *(f"{value:.9g}" for value in values.values())]))
        if not run.is_remote:
            with run.local(METRICS).open("a") as file:
                file.write(self._padded(self._lines[-1]))
        if row.step % (self.job.config.trainer.log_every_n_steps or LOG_EVERY) == 0 or row.step == trainer.max_steps:
            self._log(row.step, values)

    def add(self, step: int, values: dict[str, float]) -> None:
        """More figures of the newest step."""
        self._log(step, values)
        if self._lines:
            cells = dict(zip(self._columns, self._lines[-1].split(","), strict=False))
            cells |= {column: f"{value:.9g}" for column, value in values.items()}
            self._columns += [column for column in values if column not in self._columns]
            self._lines[-1] = ",".join(cells.get(column, "") for column in self._columns)
            self._write_all()

    def make_durable(self) -> None:
        if self.job.run.is_remote:
            self._write_all()
        else:
            with self.job.run.local(METRICS).open("a") as file:
                os.fsync(file.fileno())
