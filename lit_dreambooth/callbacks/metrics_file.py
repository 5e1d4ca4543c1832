"""metrics.csv, with each step once, and the same figures to the trainer's loggers."""

import logging
import re
from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.callbacks.step_log import Row
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.run.names import METRICS, METRICS_COPY

log = logging.getLogger(__name__)

COLUMNS = {
    "train/loss": "loss",
    "train/instance_loss": "instance_loss",
    "train/prior_loss": "prior_loss",
    "train/grad_norm": "grad_norm",
    "train/lr": "lr",
}
NUMBER = r"(-?\d+(\.\d+)?(e[+-]\d+)?|-?inf|nan)"
WHOLE_LINE = re.compile(rf"\d+(,{NUMBER}){{{len(COLUMNS)}}}(,{NUMBER}?)*")


class MetricsFile(RunCallback):
    """Lightning's CSVLogger deletes the old file on a resume."""

    def __init__(self, trainer: RunTrainer) -> None:
        super().__init__(trainer)
        self._columns = ["step", *COLUMNS]
        self._lines: list[str] = []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        rows = self._read_rows(METRICS_COPY) | self._read_rows(METRICS)
        # Steps after the checkpoint will be made again.
        kept = [rows[step] for step in sorted(rows) if step <= trainer.global_step]
        self._columns = list(dict.fromkeys([*self._columns, *(column for row in kept for column in row)]))
        self._lines = [",".join(row.get(column, "") for column in self._columns) for row in kept]
        if lost := trainer.global_step - len(kept):
            log.warning(
                f"{self.trainer.run.name}/{METRICS} has lost the figures of {lost:,} steps. The model is unharmed."
            )
        self._write_all()

    def _read_rows(self, name: str) -> dict[int, dict[str, str]]:
        """Gives the whole rows by their steps. A kill may have cut the last line."""
        header, *lines = (self.trainer.run.read(name) or b"").decode(errors="replace").replace("\r", "").split("\n")
        columns = header.split(",")
        if columns[: len(self._columns)] != self._columns:
            return {}
        cells = [line.split(",") for line in lines[:-1] if WHOLE_LINE.fullmatch(line)]
        return {int(row[0]): dict(zip(columns, row, strict=False)) for row in cells}

    def _padded(self, line: str) -> str:
        return line + "," * (len(self._columns) - 1 - line.count(",")) + "\n"

    def _write_all(self) -> None:
        content = "".join(map(self._padded, [",".join(self._columns), *self._lines])).encode()
        for name in (METRICS_COPY, METRICS):
            self.trainer.run.write(name, content)

    def _log(self, step: int, values: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(values, step=step)

    def offer(self, values: Mapping[str, float]) -> None:
        """Puts figures into `trainer.callback_metrics`. Call on all ranks."""
        self.trainer.callback_metrics.update({name: torch.tensor(value) for name, value in values.items()})

    def read(self, row: Row) -> None:
        trainer = self.trainer
        values = {column: getattr(row, name) for column, name in COLUMNS.items()}
        if not trainer.wants_loss_at_once:
            self.offer(values)
        if not trainer.is_global_zero:
            return
        self._lines.append(str(row.step))
        if self._fill_last_line(values | row.logged):
            self._write_all()
        elif not trainer.run.is_remote:
            with trainer.run.local(METRICS).open("a") as file:
                file.write(self._padded(self._lines[-1]))
        if row.step % trainer.log_every_n_steps == 0 or row.step == trainer.max_steps:
            self._log(row.step, values)  # Lightning itself passes on what was logged.

    def _fill_last_line(self, values: Mapping[str, float]) -> bool:
        """Says whether the file has gained a column."""
        cells = dict(zip(self._columns, self._lines[-1].split(","), strict=False))
        cells |= {name.replace(",", ";"): f"{value:.9g}" for name, value in values.items()}
        added = [column for column in cells if column not in self._columns]
        self._columns += added
        self._lines[-1] = ",".join(cells.get(column, "") for column in self._columns)
        return bool(added)

    def add(self, step: int, values: dict[str, float]) -> None:
        """Adds more figures of the newest step."""
        self._log(step, values)
        if self._lines:
            self._fill_last_line(values)
            self._write_all()

    def make_durable(self) -> None:
        self._write_all()
