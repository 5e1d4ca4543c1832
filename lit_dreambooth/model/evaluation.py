"""What a run samples, and what it scores the samples against."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from PIL.Image import Image

from lit_dreambooth.data.contract import Needs
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.generation import seeds_for
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.sample_rows import SampleRows
from lit_dreambooth.model.sampling import Sampling
from lit_dreambooth.quality import report, subjects
from lit_dreambooth.quality.edits import Edit, of_pairs
from lit_dreambooth.quality.scoring import Scorer
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.run import REPORT_PAGE, Run
from lit_dreambooth.settings import Settings

SCORED_PAIRS = 16
KEYS_OF_HELD_OUT_DATA = (
    *("instance_prompt", "caption_field", "caption_encoding", "caption_lines"),
    *("buckets", "bucket_step", "min_bucket_size", "max_bucket_size", "upscale", "background", "masks"),
    *("cache", "cache_dir", "cache_limit_gb"),
)


@contextmanager
def in_validation_keys() -> Iterator[None]:
    """The held-out images are a datamodule too, whose errors name its own keys."""
    try:
        yield
    except UserError as error:
        message = str(error).replace("data.instance_data", "validation.data")
        raise UserError(message.replace("data.reference_data", "validation.reference_data")) from error


class Evaluation:
    """The `samples` and `validation` keys, applied to a run's data. Nothing is loaded before it is needed."""

    def __init__(self, model: Model, sampling: Sampling, data: DreamBoothDataModule, settings: Settings) -> None:
        self._model = model
        self._sampling = sampling
        self._data = data
        self._samples = settings.samples
        self.samples = SampleRows(sampling, data, settings.samples)
        self.settings = settings.validation

    def generate(
        self,
        wanted: Mapping[str, Sequence[int]],
        network: Network | None = None,
        edits: Mapping[str, Edit] | None = None,
        steps: int | None = None,
    ) -> dict[str, list[Image]]:
        return self._sampling.images(wanted, self._samples, network, edits, steps)

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.settings, self._model.parallel.root_device)

    def subjects(self, templates: Sequence[str] | None, words: str | None = None) -> list[ScoredSubject]:
        """`words` name the subject of images that have captions alone."""
        data = self._data
        return subjects.find(data.instances, data.store, data.options, templates, self.settings.class_prompt, words)

    @cached_property
    def scored_subjects(self) -> list[ScoredSubject]:
        return self.subjects(self.settings.prompts) if self.settings.every else []

    @cached_property
    def scored_pairs(self) -> dict[str, Edit]:
        """These are the held-out edits. Call it on all ranks."""
        if not (self.settings.data and self._model.family.most_references):
            return {}
        samples = self.indexed_held_out.instances
        pairs = np.flatnonzero(samples.index.reference_counts).tolist()
        return of_pairs(samples, subjects.spread(pairs, SCORED_PAIRS), self._data.store, self._data.options)

    def seeds(self, scored: Sequence[ScoredSubject] | None = None, count: int | None = None) -> dict[str, range]:
        """Gives what is sampled for the scores: so many images of each of the subjects' prompts, and one of a pair."""
        prompts = subjects.prompts_of(self.scored_subjects if scored is None else scored)
        wanted = seeds_for(prompts, count or self.settings.images_per_prompt) | seeds_for(list(self.scored_pairs), 1)
        if not wanted:
            raise UserError(
                "An edit model is scored on pairs that it does not train on, and there are none. Move a few pairs into "
                "folders of their own, and name those as validation.data and validation.reference_data."
            )
        return wanted

    def protocol(self) -> dict[str, Any]:
        """Gives what must be the same for two scores to be comparable."""
        samples = self.samples.in_force()
        return {
            "encoders": self.scorer.encoder_names,
            "prompts": [[*subject.prompts, subject.class_prompt] for subject in self.scored_subjects],
            "images_per_prompt": self.settings.images_per_prompt,
            "sampling": [samples.steps, samples.guidance_scale, *filter(None, [samples.base, samples.sampler])],
        } | ({"pairs": list(self.scored_pairs)} if self.scored_pairs else {})

    def held_out(self) -> DreamBoothDataModule:
        """Gives the images of validation.data, read as the run's own are, but with no random changes."""
        trained_on = self._data
        shared = {key: getattr(trained_on, key) for key in KEYS_OF_HELD_OUT_DATA}
        shared |= {"resolution": trained_on.largest_resolution, "kohya_folders": trained_on.reads_folder_names}
        shared |= {"trigger": trained_on.trigger or "", "literal_captions": True}
        shared["reference_data"] = self.settings.reference_data
        data = DreamBoothDataModule(self.settings.data, global_batch_size=self.settings.loss_draws, **shared)
        data.keep_reading_of({"reading_version": trained_on.reading_version})
        return data

    @cached_property
    def indexed_held_out(self) -> DreamBoothDataModule:
        """Its step 0 is the fixed images and noise. The seed is no run's own, so that runs can be compared."""
        model = self._model
        data = self.held_out()
        needs = Needs(
            model.family.resolution, model.family.size_multiple, 0, model.parallel.ranks, editing=model.editing
        )
        with in_validation_keys():
            data.index(**vars(needs))
        return data

    @cached_property
    def _photos(self) -> list[tuple[str, Image]]:
        data = self._data
        found = subjects.find(data.instances, data.store, data.options, None, None, with_edits=True)
        return [pair for one in found for pair in zip(one.captions, one.photos, strict=True)]

    def write_report_page(self, run: Run, facts: report.Facts) -> None:
        run.write(REPORT_PAGE, report.build(run, self._photos, facts))
