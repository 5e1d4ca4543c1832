"""metrics.csv, with each step once, and the same figures to the trainer's loggers."""

import os

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.job import Job
from lit_dreambooth.run import METRICS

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
        self._lines: list[str] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        # Steps after the checkpoint will be made again, and a kill may have cut the last line.
        old = (self.job.run.read(METRICS) or b"").decode(errors="replace").split("\n")[1:-1]
        kept = [line for line in old if (step := line.split(",")[0]).isdigit() and int(step) <= trainer.global_step]
        self._lines = [",".join(["step", *COLUMNS]), *kept]
        self._write_all()

    def _write_all(self) -> None:
        self.job.run.write(METRICS, "".join(f"{line}\n" for line in self._lines).encode())

    def read(self, row: Row) -> None:
        trainer, run = self.job.trainer, self.job.run
        if not trainer.is_global_zero:
            return
        values = {column: getattr(row, name) for column, name in COLUMNS.items()}
        line = ",".join([str(row.step), *(f"{value:.9g}" for value in values.values())])
        if run.is_remote:
            self._lines.append(line)
        else:
            with run.local(METRICS).open("a") as file:
                print(line, file=file)
        if row.step % trainer.log_every_n_steps == 0 or row.step == trainer.max_steps:
            for logger in trainer.loggers:
                logger.log_metrics(values, step=row.step)

    def make_durable(self) -> None:
        if self.job.run.is_remote:
            self._write_all()
        else:
            with self.job.run.local(METRICS).open("a") as file:
                os.fsync(file.fileno())
