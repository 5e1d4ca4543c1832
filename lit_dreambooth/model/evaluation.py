"""What a run samples, and what it scores the samples against."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from PIL.Image import Image

from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.sampling import Sampling
from lit_dreambooth.quality import report, subjects
from lit_dreambooth.quality.scoring import Scorer
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.run import REPORT_PAGE, Run
from lit_dreambooth.settings import SampleSettings, Settings

SAMPLED_PROMPTS = 2
"""By default, this many of the instance prompts are sampled, and this many of the class prompts."""
KEYS_OF_HELD_OUT_DATA = (
    *("instance_prompt", "caption_field", "caption_encoding", "caption_lines"),
    *("buckets", "bucket_step", "min_bucket_size", "max_bucket_size", "upscale", "background", "masks"),
    *("cache", "cache_dir", "cache_limit_gb"),
)


class Evaluation:
    """The `samples` and `validation` keys, applied to a run's data. Nothing is loaded before it is needed."""

    def __init__(self, model: Model, sampling: Sampling, data: DreamBoothDataModule, settings: Settings) -> None:
        self._model = model
        self._sampling = sampling
        self._data = data
        self._samples = settings.samples
        self.settings = settings.validation

    def samples_in_force(self) -> SampleSettings:
        """Gives the `samples` keys with values in place of null. The prompts are known once the data is indexed."""
        samples = self._sampling.resolved_samples(self._samples)
        data = self._data
        if not data.is_indexed:
            return samples
        if samples.prompts is None:
            return replace(samples, prompts=[*data.prompts[:SAMPLED_PROMPTS], *data.class_prompts[:SAMPLED_PROMPTS]])
        filled = [subjects.fill_prompts(samples.prompts, *words) for words in data.subject_words] or [samples.prompts]
        return replace(samples, prompts=[one for same in zip(*filled, strict=True) for one in dict.fromkeys(same)])

    def check_placeholders(self) -> None:
        """Call once the data is indexed."""
        if not self._data.subject_words and any(map(subjects.has_placeholder, self._samples.prompts or ())):
            raise UserError(
                "samples.prompts hold {subject} or [trigger], but the images have only captions, so the subject's "
                "words are unknown. Set data.trigger, or write the words out."
            )

    def generate(self, wanted: Mapping[str, Sequence[int]], network: Network | None = None) -> dict[str, list[Image]]:
        return self._sampling.images(wanted, self._samples, network)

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

    @property
    def prompts(self) -> list[str]:
        return subjects.prompts_of(self.scored_subjects)

    def protocol(self) -> dict[str, Any]:
        """Gives what must be the same for two scores to be comparable."""
        samples = self.samples_in_force()
        return {
            "encoders": self.scorer.encoder_names,
            "prompts": [[*subject.prompts, subject.class_prompt] for subject in self.scored_subjects],
            "images_per_prompt": self.settings.images_per_prompt,
            "sampling": [samples.steps, samples.guidance_scale, *filter(None, [samples.base, samples.sampler])],
        }

    def held_out(self) -> DreamBoothDataModule:
        """Gives the images of validation.data, read as the run's own are, but with no random changes."""
        trained_on = self._data
        shared = {key: getattr(trained_on, key) for key in KEYS_OF_HELD_OUT_DATA}
        shared |= {"resolution": trained_on.largest_resolution, "kohya_folders": trained_on.reads_folder_names}
        shared |= {"trigger": trained_on.trigger or "", "literal_captions": True}
        data = DreamBoothDataModule(self.settings.data, global_batch_size=self.settings.loss_draws, **shared)
        data.keep_reading_of({"reading_version": trained_on.reading_version})
        return data

    @cached_property
    def _photos(self) -> list[tuple[str, Image]]:
        return [pair for one in self.subjects(None) for pair in zip(one.captions, one.photos, strict=True)]

    def write_report_page(self, run: Run, step: int, seconds: Mapping[str, float], warnings: Sequence[str]) -> None:
        run.write(REPORT_PAGE, report.build(run, step, self._photos, seconds, warnings))
