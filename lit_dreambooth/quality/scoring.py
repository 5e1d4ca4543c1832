"""From images of fixed prompts to the metrics, and from the metrics to `val/score`."""

import math
from collections.abc import Mapping, Sequence

import torch
from PIL.Image import Image

from lit_dreambooth.quality.encoders import open_encoder
from lit_dreambooth.quality.metrics import Copying, Diversity, Likeness, PromptFidelity
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.settings import ValidationSettings

PROMPT_WEIGHT = 2.5
"""CLIP-T moves over a range that is about this much narrower than DINO's."""
COPY_WEIGHT = 2.0
LONE_PHOTO_NEARNESS = 0.85
SCORE = "score"


def score(values: Mapping[str, float], base: Mapping[str, float]) -> float:
    """`base` holds the untrained model's values. docs/sweeps.md gives the reasons."""
    copying = max(0.0, values["copy"] - values["copy_of_photos"])
    drift = max(0.0, values["pres"] - base["pres"]) if "pres" in values and "pres" in base else 0.0
    return values["dino"] + PROMPT_WEIGHT * values["clip_t"] - COPY_WEIGHT * copying - drift


class Scorer:
    def __init__(self, settings: ValidationSettings, device: torch.device) -> None:
        names = settings.image_encoder, settings.text_image_encoder, settings.diversity_encoder
        self.encoders = {name: open_encoder(name, device) for name in names}
        self.dino, self.clip, self.variety = (self.encoders[name] for name in names)

    def check(self) -> None:
        for encoder in self.encoders.values():
            encoder.check(reads_text=encoder is self.clip)

    def load(self) -> None:
        """Onto the host. Each goes to the device only while it is used, when sampling has ended."""
        for encoder in self.encoders.values():
            encoder.load_on_host()

    @property
    def encoder_names(self) -> dict[str, str]:
        """For each metric."""
        names = dict.fromkeys(("dino", "pres", "copy", "copy_of_photos"), self.dino.name)
        return names | dict.fromkeys(("clip_i", "clip_t"), self.clip.name) | {"div": self.variety.name}

    def _nearness(self, photos: list[Image]) -> float:
        """How near a real photo is to the nearest other one. Being that near is no copying."""
        if len(photos) == 1:
            return LONE_PHOTO_NEARNESS
        features = self.dino.images(photos)
        return float((features @ features.T).fill_diagonal_(-1).amax(dim=1).mean())

    def measure(
        self,
        subjects: Sequence[ScoredSubject],
        images: Mapping[str, list[Image]],
        rank: int = 0,
        size: int = 1,
        group: object = None,
    ) -> dict[str, float]:
        """Each rank looks at its share of the prompts, and all get the same values."""
        options = {"process_group": group, "sync_on_compute": size > 1}
        dino, clip_i, pres = (Likeness(encoder, **options) for encoder in (self.dino, self.clip, self.dino))
        clip_t, div, copy = (
            PromptFidelity(self.clip, **options),
            Diversity(self.variety, **options),
            Copying(self.dino, **options),
        )
        work = [(one, prompt, False) for one in subjects for prompt in one.prompts]
        work += [(one, one.class_prompt, True) for one in subjects if one.class_prompt]
        for subject, prompt, is_class in work[rank::size]:
            for metric in [pres] if is_class else [dino, clip_i, copy]:
                metric.update(images[prompt], subject.photos)
            if not is_class:
                clip_t.update(images[prompt], [prompt] * len(images[prompt]))
                div.update(images[prompt])
        metrics = {"dino": dino, "clip_i": clip_i, "clip_t": clip_t, "pres": pres, "div": div, "copy": copy}
        values = {name: float(metric.compute()) for name, metric in metrics.items()}
        values["copy_of_photos"] = sum(self._nearness(subject.photos) for subject in subjects) / len(subjects)
        for encoder in self.encoders.values():
            encoder.release(keep=[photo for subject in subjects for photo in subject.photos])
        return {name: value for name, value in values.items() if not math.isnan(value)}
