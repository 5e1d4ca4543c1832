"""Sample grids of the same prompts and seeds: before training, at an interval, and after it."""

from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from PIL.Image import Image

from lit_dreambooth.callbacks.step_log import StepLog
from lit_dreambooth.console import progress
from lit_dreambooth.errors import Stopped
from lit_dreambooth.job import Job
from lit_dreambooth.quality import grid
from lit_dreambooth.quality.sampling import Sampler, images_at_once
from lit_dreambooth.run import SAMPLES

COMPARISON = f"{SAMPLES}/before-after.png"
# Class images take the seeds from 0 up; a grid must not show the very images that were trained on.
FIRST_SEED = 1_000_000


def file_of(step: int) -> str:
    return f"{SAMPLES}/step-{step:08d}.png"


class SampleGrids(Callback):
    def __init__(self, job: Job, steps: StepLog) -> None:
        self.job, self.steps = job, steps

    @property
    def prompts(self) -> list[str]:
        return list(self.job.config.samples.prompts)

    @cached_property
    def _text(self) -> dict[str, dict[str, Any]]:
        """For each prompt, what the network takes. Frozen encoders are needed only this once."""
        model = self.job.model
        prepare = (lambda tokens: tokens) if model.train_text_encoder else model.frozen.embed
        return {prompt: prepare(model.frozen.tokenize([prompt])) for prompt in ("", *self.prompts)}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.write("Before")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        every, step = self.job.config.samples.every, trainer.global_step
        if every and step % every == 0 and step < trainer.max_steps:
            with suppress(Stopped):  # The checkpoint callback comes next, saves, and stops the run.
                self.write(f"Step {step:,}")

    def write_last(self) -> None:
        run, step = self.job.run, self.job.trainer.global_step
        self.write(f"After {step:,} steps")
        if self.prompts and self.job.trainer.is_global_zero:
            pngs = [png for png in (run.read(file_of(0)), run.read(file_of(step))) if png]
            run.write(COMPARISON, grid.to_png(grid.side_by_side(*pngs)))

    def write(self, title: str) -> None:
        job, count = self.job, self.job.config.samples.images_per_prompt
        if not self.prompts:
            return
        with self.steps.paused():
            job.model.network.eval()
            try:
                images = self._sample([(prompt, FIRST_SEED + n) for prompt in self.prompts for n in range(count)])
            finally:
                job.model.network.train()
                job.release_frozen()
            rows = [(prompt, images[n * count : (n + 1) * count]) for n, prompt in enumerate(self.prompts)]
            job.strategy.ranks.first(
                lambda: job.run.write(file_of(job.trainer.global_step), grid.to_png(grid.grid(title, rows)))
            )

    def _sample(self, wanted: list[tuple[str, int]]) -> list[Image]:
        """Shared out over the ranks in rounds. A sharded network needs all ranks in each, so spare ones repeat."""
        job, strategy, ranks = self.job, self.job.strategy, self.job.strategy.ranks
        sampler = Sampler(job.model.family, job.config.samples.steps, job.config.samples.guidance_scale)
        size = (job.data.resolution or 0,) * 2
        at_once = min(images_at_once(size), -(-len(wanted) // ranks.size))
        batches = [wanted[start : start + at_once] for start in range(0, len(wanted), at_once)]
        text, network = self._text, partial(strategy.forward, job.model.network)
        job.release_frozen()
        images: list[Image] = []
        with progress(len(wanted), "Sampling", "images") as shown:
            for first in range(0, len(batches), ranks.size):
                spare, made = first + ranks.rank >= len(batches), []
                if not spare or strategy.equal_passes:
                    prompts, seeds = zip(*batches[min(first + ranks.rank, len(batches) - 1)], strict=True)
                    rows = [text[prompt] for prompt in ("",) * len(prompts) + prompts]
                    both = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
                    latents = sampler.sample(network, both, seeds, size, job.model.device)
                    made = [] if spare else job.model.frozen.decode(latents)
                for theirs in ranks.gather(made):
                    images += theirs
                    shown.update(len(theirs))
        return images
