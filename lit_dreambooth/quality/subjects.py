"""What a run's images are scored against: each subject's photos, and the prompts that test it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lit_dreambooth.data.cache import Cache
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.samples import Samples
from lit_dreambooth.data.steps import Options, read_view

SCENES = ("in the snow", "on the beach", "in the jungle", "with a city in the background")
MOST_SUBJECTS = 4
MOST_PHOTOS = 32
MOST_LOOKED_AT = 2000


@dataclass(frozen=True)
class ScoredSubject:
    photos: list[Image.Image]
    captions: list[str]
    prompts: list[str]
    class_prompt: str | None
    is_guessed: bool = False
    """Whether a whole caption stands for {subject} in the prompts, for want of the subject's own words."""


def prompts_of(subjects: Sequence[ScoredSubject]) -> list[str]:
    """All that must be sampled to score them."""
    return [prompt for one in subjects for prompt in (*one.prompts, one.class_prompt) if prompt]


def fill_prompts(templates: Sequence[str], subject_prompt: str) -> list[str]:
    """`{subject}` becomes the subject's words: "sks dog" for the prompt "a photo of sks dog"."""
    words = re.sub(r"^(an? )?((photo|photograph|picture|image) of (an? |the )?)?", "", subject_prompt, flags=re.I)
    return [template.replace("{subject}", words) for template in templates]


def _spread(items: Sequence[int], most: int) -> list[int]:
    return [items[n] for n in np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)]


def find(
    samples: Samples,
    cache: Cache,
    options: Options,
    templates: Sequence[str] | None,
    class_prompt: str | None,
    words: str | None = None,
) -> list[ScoredSubject]:
    """Images that share a prompt are a subject. `words` stand in for the prompt of those with captions alone.

    With neither, they are tested with their first captions.
    """
    groups: dict[tuple[int, str], list[int]] = {}
    for sample in _spread(range(len(samples)), MOST_LOOKED_AT):
        part = int(samples.part_of[sample])
        groups.setdefault((part, str(samples.compose(part, "", samples.index.texts(sample)[2]))), []).append(sample)
    subjects = []
    for (part, shared_prompt), members in list(groups.items())[:MOST_SUBJECTS]:
        prompt = shared_prompt or words
        photos, captions = [], []
        for sample in _spread(members, MOST_PHOTOS):
            with suppress(BadSample):  # Training names it.
                photos.append(
                    Image.fromarray(read_view(samples, sample, samples.view(sample, 0), cache, options, 8)[0])
                )
                captions.append(str(samples.caption(sample)))
        usual = [f"{prompt} {scene}" for scene in SCENES] if prompt else list(dict.fromkeys(captions))[: len(SCENES)]
        if photos:
            prompts = fill_prompts(templates, prompt or captions[0]) if templates else usual
            is_guessed = not prompt and any("{subject}" in template for template in templates or ())
            its_class = class_prompt or samples.parts[part].class_prompt
            subjects.append(ScoredSubject(photos, captions, prompts, its_class, is_guessed))
    return subjects
