"""From images of fixed prompts to the metrics, and from the metrics to `val/score`."""

import math
from collections.abc import Mapping, Sequence
from itertools import product

import torch
from PIL.Image import Image, fromarray

from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.quality.edits import Edit
from lit_dreambooth.quality.encoders import open_encoder
from lit_dreambooth.quality.metrics import Copying, Diversity, EditKept, EditMade, Likeness, PromptFidelity
from lit_dreambooth.quality.subjects import ScoredSubject
from lit_dreambooth.settings import ValidationSettings

PROMPT_WEIGHT = 2.5
"""CLIP-T moves over a range that is about this much narrower than DINO's."""
COPY_WEIGHT = 2.0
LONE_PHOTO_NEARNESS = 0.85
SCORE = "score"
EDIT_METRICS = ("edit_dino", "edit_made", "edit_kept")
BEST_SCORE = "val/best_score"


def score(values: Mapping[str, float], base: Mapping[str, float]) -> float:
    """Returns `val/score`. `base` holds the untrained model's values, and docs/sweeps.md gives the reasons."""
    of_edits = sum(values.get(name, 0.0) for name in EDIT_METRICS)
    if "dino" not in values:
        return of_edits
    copying = max(0.0, values["copy"] - values["copy_of_photos"])
    drift = max(0.0, values["pres"] - base["pres"]) if "pres" in values and "pres" in base else 0.0
    return values["dino"] + PROMPT_WEIGHT * values["clip_t"] - COPY_WEIGHT * copying - drift + of_edits


class Scorer:
    def __init__(self, settings: ValidationSettings, device: torch.device) -> None:
        names = settings.image_encoder, settings.text_image_encoder, settings.diversity_encoder
        self.encoders = {name: open_encoder(name, device) for name in names}
        self.dino = self.encoders[settings.image_encoder]
        self.clip = self.encoders[settings.text_image_encoder]
        self.variety = self.encoders[settings.diversity_encoder]

    def check(self) -> None:
        for encoder in self.encoders.values():
            encoder.check(reads_text=encoder is self.clip)

    def load(self) -> None:
        """Loads the encoders onto the host. Each goes to the device only while it is used, after sampling."""
        for encoder in self.encoders.values():
            encoder.load_on_host()

    @property
    def encoder_names(self) -> dict[str, str]:
        """Returns the name of each metric's encoder."""
        return {
            "dino": self.dino.name,
            "pres": self.dino.name,
            "copy": self.dino.name,
            "copy_of_photos": self.dino.name,
            "clip_i": self.clip.name,
            "clip_t": self.clip.name,
            "div": self.variety.name,
        }

    def _nearness(self, photos: list[Image]) -> float:
        """Returns how near a real photo is to the nearest other one. Being that near is no copying."""
        if len(photos) == 1:
            return LONE_PHOTO_NEARNESS
        features = self.dino.images(photos)
        return float((features @ features.T).fill_diagonal_(-1).amax(dim=1).mean())

    def measure(
        self, subjects: Sequence[ScoredSubject], images: Mapping[str, list[Image]], ranks: Ranks | None = None
    ) -> dict[str, float]:
        """Each rank looks at its share of the prompts, and all get the same values."""
        values = self._measure(subjects, images, ranks or Ranks()) if subjects else {}
        self.release(subjects)
        return values

    def measure_each(
        self,
        subjects: Sequence[ScoredSubject],
        images: Mapping[str, list[Image]],
        ranks: Ranks | None = None,
        pairs: Mapping[str, Edit] | None = None,
    ) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Gives the same with the scores of the held-out `pairs`, and each one's own of several subjects, by name."""
        named = subjects if len(subjects) > 1 else ()
        each = {one.name: self._measure([one], images, ranks or Ranks()) for one in named}
        of_edits = self._measure_edits(pairs, images, ranks or Ranks()) if pairs else {}
        return self.measure(subjects, images, ranks) | of_edits, each

    def _measure_edits(
        self, pairs: Mapping[str, Edit], images: Mapping[str, list[Image]], ranks: Ranks
    ) -> dict[str, float]:
        """A pair with no reference of its result's shape has no pixels to compare, and counts for DINO alone."""
        options = {"process_group": ranks.group, "sync_on_compute": ranks.size > 1}
        dino, made, kept = Likeness(self.dino, **options), EditMade(**options), EditKept(**options)

        def look_at_own_share() -> None:
            for name, pair in list(pairs.items())[ranks.rank :: ranks.size]:
                assert pair.result is not None
                dino.update(images[name], [fromarray(pair.result)])
                if pair.unedited is not None:
                    for metric, image in product((made, kept), images[name]):
                        metric.update(image, pair.unedited, pair.result)

        ranks.together(look_at_own_share)
        values = [float(metric.compute()) for metric in (dino, made, kept)]
        return {name: value for name, value in zip(EDIT_METRICS, values, strict=True) if not math.isnan(value)}

    def release(self, subjects: Sequence[ScoredSubject]) -> None:
        """Takes the encoders off the device. The features of those subjects' photos are kept."""
        for encoder in self.encoders.values():
            encoder.release(keep=[photo for subject in subjects for photo in subject.photos])

    def _measure(
        self, subjects: Sequence[ScoredSubject], images: Mapping[str, list[Image]], ranks: Ranks
    ) -> dict[str, float]:
        options = {"process_group": ranks.group, "sync_on_compute": ranks.size > 1}
        dino = Likeness(self.dino, **options)
        clip_i = Likeness(self.clip, **options)
        pres = Likeness(self.dino, **options)
        clip_t = PromptFidelity(self.clip, **options)
        div = Diversity(self.variety, **options)
        copy = Copying(self.dino, **options)
        work = [(one, prompt, False) for one in subjects for prompt in one.prompts]
        work += [(one, one.class_prompt, True) for one in subjects if one.class_prompt]

        def look_at_own_share() -> None:
            for subject, prompt, is_class in work[ranks.rank :: ranks.size]:
                generated = images[prompt]
                if is_class:
                    pres.update(generated, subject.photos)
                    continue
                for metric in (dino, clip_i, copy):
                    metric.update(generated, subject.photos)
                clip_t.update(generated, [prompt] * len(generated))
                div.update(generated)

        ranks.together(look_at_own_share)
        nearness = ranks.together(lambda: [self._nearness(subject.photos) for subject in subjects])
        metrics = {"dino": dino, "clip_i": clip_i, "clip_t": clip_t, "pres": pres, "div": div, "copy": copy}
        values = {name: float(metric.compute()) for name, metric in metrics.items()}
        values["copy_of_photos"] = sum(nearness) / len(subjects)
        return {name: value for name, value in values.items() if not math.isnan(value)}
