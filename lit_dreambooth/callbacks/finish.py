"""The end of a run: its last checkpoint, the model, the last grid, and then the report, which marks it finished."""

import json
import logging
import shlex
from functools import partial

from lightning.pytorch import LightningModule, Trainer

from lit_dreambooth import __version__
from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.progress import ProgressBar
from lit_dreambooth.callbacks.run_callback import RunCallback
from lit_dreambooth.callbacks.samples import SampleGrids
from lit_dreambooth.callbacks.throughput import Throughput
from lit_dreambooth.callbacks.users_parts import STOPPED_BY
from lit_dreambooth.callbacks.validation import Validation
from lit_dreambooth.export.card import Card
from lit_dreambooth.job import monitors
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.model.writing import write_model
from lit_dreambooth.planning.memory import peak_so_far
from lit_dreambooth.quality.report import comfyui_file
from lit_dreambooth.run import EMA_MODEL, MODEL, REPORT, REPORT_PAGE
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.run.names import COMPARISON

log = logging.getLogger(__name__)

REPORT_VERSION = 1


class Finish(RunCallback):
    def __init__(
        self,
        trainer: RunTrainer,
        checkpoints: Checkpoints,
        grids: SampleGrids,
        scores: Validation,
        speed: Throughput,
        bar: ProgressBar,
    ) -> None:
        super().__init__(trainer)
        self.checkpoints = checkpoints
        self.grids = grids
        self.scores = scores
        self.speed = speed
        self.bar = bar

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # It was stopped after its last checkpoint, so no loop will run.
        if trainer.global_step >= trainer.max_steps or trainer.should_stop:
            self.checkpoints.nans.check_end()
            self.trainer.parallel.ranks.first(self.checkpoints.prune)
            self._deliver()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.checkpoints.save_last()
        self.bar.close()
        self._deliver()

    def _deliver(self) -> None:
        trainer = self.trainer
        ranks = self.trainer.parallel.ranks
        stopped_by = monitors.rule_that_stopped(trainer)  # The last validation could still set one off.
        with self.checkpoints.steps.paused("Exporting"):
            ranks.first(self._export)
        has_comparison = self.grids.write_last()
        self.scores.finish()
        self.checkpoints.keep_step()
        ranks.first(trainer.run.forget_downloads)
        ranks.first(partial(self.trainer.write_report_page, self.scores.evaluation))
        history = self.scores.history
        peak = max(ranks.share(peak_so_far(trainer.module.device)))
        sync = trainer.parallel.sync
        report = {
            "version": REPORT_VERSION,
            "release": __version__,
            "steps": trainer.global_step,
            "stopped_by_patience": trainer.settings.validation.patience if self.scores.is_stale else None,
            STOPPED_BY: stopped_by,
            "world_size": ranks.size,
            "strategy": trainer.parallel.label,
            "context_parallel_size": trainer.parallel.exchange.size,
            "global_batch_size": trainer.data.global_batch_size,
            "micro_batch_size": trainer.data.images_at_once,
            "sync": sync.mode,
            **sync.keys,
            **self.speed.figures(),
            "peak_memory_bytes": peak,
            "seconds": trainer.seconds,
            "data": trainer.data.report(),
            **history.summary(),
            "changes": trainer.changes,
            "warnings": [*trainer.warnings(), *history.warnings(trainer.run.name)],
        }
        ranks.first(lambda: trainer.run.write(REPORT, json.dumps(report, indent=2).encode()))
        log.info(f"Done:     {report['steps']:,} steps at {report['images_per_second']:.3g} images/s")
        log.info(f"Model:    {trainer.run.name}/{MODEL}")
        if trainer.is_global_zero:
            log.info(f"ComfyUI:  {self._for_comfyui(history.best)}")
        if has_comparison:
            log.info(f"Samples:  {trainer.run.name}/{COMPARISON}")
        if history.best:
            log.info(f"Best:     step {history.best:,}; `export` and `generate` take --checkpoint best")
        for warning in history.warnings(trainer.run.name):
            log.warning(warning)
        log.info(f"Report:   {trainer.run.name}/{REPORT_PAGE}")

    def _for_comfyui(self, best: int | None) -> str:
        run = self.trainer.run
        if file := comfyui_file(run, best) or comfyui_file(run):
            return f"copy {run.name}/{file} into its models/loras"
        return f"lit-dreambooth export {shlex.quote(run.name)} --format single-file --out model.safetensors"

    def _export(self) -> None:
        """From the checkpoint, a tensor at a time, so that no strategy is involved."""
        run = self.trainer.run
        model = self.trainer.module
        saved = Checkpoint.open(run, self.trainer.global_step)
        card = Card.of(model.base, saved)
        for section, name in (("weights", MODEL), ("ema", EMA_MODEL)):
            if trained := self.checkpoints.nans.checked(saved.section(section)):
                write_model(run, name, model.family, trained, model.spec.lora, card)
