"""The end of a run: its last checkpoint and grid, the model, and last of all the report, which marks it finished."""

import json
import logging

from lightning.pytorch import Callback, LightningModule, Trainer

from lit_dreambooth import __version__
from lit_dreambooth.callbacks.checkpoints import Checkpoints
from lit_dreambooth.callbacks.progress import ProgressBar
from lit_dreambooth.callbacks.samples import COMPARISON, SampleGrids
from lit_dreambooth.callbacks.throughput import Throughput
from lit_dreambooth.callbacks.validation import Validation
from lit_dreambooth.export import lora, pipeline
from lit_dreambooth.export.card import Card
from lit_dreambooth.job import Job
from lit_dreambooth.run import CARD, EMA_MODEL, MODEL, REPORT, REPORT_PAGE
from lit_dreambooth.run.checkpoint import Checkpoint
from lit_dreambooth.sizing.memory import peak_so_far

log = logging.getLogger(__name__)

REPORT_VERSION = 1


class Finish(Callback):
    def __init__(
        self,
        job: Job,
        checkpoints: Checkpoints,
        grids: SampleGrids,
        scores: Validation,
        speed: Throughput,
        bar: ProgressBar,
    ) -> None:
        self.job, self.checkpoints, self.grids = job, checkpoints, grids
        self.scores, self.speed, self.bar = scores, speed, bar

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step >= trainer.max_steps:  # It was stopped after its last checkpoint: no loop will run.
            self.checkpoints.nans.check_end()
            self.job.strategy.ranks.first(self.checkpoints.prune)
            self._deliver()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.checkpoints.save_last()
        self.bar.close()
        self._deliver()

    def _deliver(self) -> None:
        job, ranks = self.job, self.job.strategy.ranks
        self.grids.write_last()
        self.scores.finish()
        with self.checkpoints.steps.paused("Exporting"):
            ranks.first(self._export)
        ranks.first(job.write_report_page)
        history = self.scores.history
        peak = max(ranks.share(peak_so_far(job.model.device)))
        sync = job.strategy.sync
        report = {
            "version": REPORT_VERSION,
            "release": __version__,
            "steps": job.trainer.global_step,
            "stopped_by_patience": job.settings.validation.patience if self.scores.is_stale else None,
            "world_size": ranks.size,
            "strategy": job.strategy.label,
            "global_batch_size": job.data.global_batch_size,
            "micro_batch_size": job.config.data.micro_batch_size,
            "sync": sync.mode,
            **{"local": {"sync_period": sync.period}, "powersgd": {"sync_rank": sync.rank}}.get(sync.mode, {}),
            **self.speed.figures(),
            "peak_memory_bytes": peak,
            "seconds": job.seconds,
            "data": job.data.report(),
            **history.summary(),
        }
        ranks.first(lambda: job.run.write(REPORT, json.dumps(report, indent=2).encode()))
        log.info(f"Done:     {report['steps']:,} steps at {report['images_per_second']:.3g} images/s")
        log.info(f"Model:    {job.run.name}/{MODEL}")
        if self.grids.prompts:
            log.info(f"Samples:  {job.run.name}/{COMPARISON}")
        if history.best:
            log.info(f"Best:     step {history.best:,}; `export` and `generate` take --checkpoint best")
        for warning in history.warnings(job.run.name):
            log.warning(warning)
        log.info(f"Report:   {job.run.name}/{REPORT_PAGE}")

    def _export(self) -> None:
        """From the checkpoint, a tensor at a time, so that no strategy is involved."""
        run, model = self.job.run, self.job.model
        saved = Checkpoint.open(run, self.job.trainer.global_step)
        card = Card.of(model.base, saved)
        for section, name in (("weights", MODEL), ("ema", EMA_MODEL)):
            if trained := self.checkpoints.nans.checked(saved.section(section)):
                with run.replace_folder(name) as folder:
                    if model.lora:
                        lora.write(run, folder, model.family, trained, model.lora.alpha, card)
                    else:
                        pipeline.write(run, folder, model.family, trained)
                    run.write(f"{folder}/{CARD}", card.text())
        run.forget_downloads()
