"""What a run's images are scored against: each subject's photos, and the prompts that test it."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lit_dreambooth.data.cache.folder import Cache
from lit_dreambooth.data.limits import BadSample
from lit_dreambooth.data.plan.samples import Samples
from lit_dreambooth.data.sources.captions import PLACEHOLDER, SUBJECT
from lit_dreambooth.data.steps import Options, read_view
from lit_dreambooth.errors import UserError

SCENES = ("in the snow", "on the beach", "in the jungle", "with a city in the background")
MOST_SUBJECTS = 4
MOST_PHOTOS = 32
MOST_LOOKED_AT = 2000
_MASK_DOWNSCALE = 8
"""A photo's mask is not used here, so any value would do."""


@dataclass(frozen=True)
class ScoredSubject:
    photos: list[Image.Image]
    captions: list[str]
    prompts: list[str]
    class_prompt: str | None
    is_guessed: bool = False
    """This is true if a whole caption stands for {subject} in the prompts, for want of the subject's own words."""
    name: str = ""
    """No other subject of the run has this name."""


def prompts_of(subjects: Sequence[ScoredSubject]) -> list[str]:
    """Returns all the prompts that must be sampled to score these subjects."""
    return [prompt for one in subjects for prompt in (*one.prompts, one.class_prompt) if prompt]


def has_placeholder(prompt: str) -> bool:
    return SUBJECT in prompt or bool(PLACEHOLDER.search(prompt))


def fill_prompts(templates: Sequence[str], subject_prompt: str, trigger: str | None = None) -> list[str]:
    """`{subject}` becomes the subject's words: "sks dog" for the prompt "a photo of sks dog".

    `[trigger]` becomes the trigger, or else those words too.
    """
    words = re.sub(r"^(an? )?((photo|photograph|picture|image) of (an? |the )?)?", "", subject_prompt, flags=re.I)
    return [PLACEHOLDER.sub(lambda _: trigger or words, template).replace(SUBJECT, words) for template in templates]


def name_subject(
    templates: Sequence[str], prompt: str | None, trigger: str | None, known: Sequence[str] | None
) -> list[str]:
    """Fills prompts in for a trained model. With no prompt and no trigger, it must have one `known` subject."""
    if not any(map(has_placeholder, templates)):
        return list(templates)
    words = prompt and fill_prompts([prompt], trigger or "")[0]
    words = words or trigger or (known[0] if known and len(known) == 1 else None)
    if not words:
        raise UserError(
            "The prompts hold {subject} or [trigger], but this model has no one instance prompt or trigger. Write the "
            "subject's words out, or give a command --data.instance_prompt 'sks dog'."
        )
    return fill_prompts(templates, words, trigger)


def spread(items: Sequence[int], most: int) -> list[int]:
    """Picks up to `most` evenly spaced items."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).astype(int)
    return [items[place] for place in places]


def find(
    samples: Samples,
    cache: Cache,
    options: Options,
    templates: Sequence[str] | None,
    class_prompt: str | None,
    words: str | None = None,
    with_edits: bool = False,
) -> list[ScoredSubject]:
    """Images that share a prompt are a subject. `words` stand in for the prompt of those with captions alone.

    With neither, they are tested with their first captions. The results of edits count only `with_edits`.
    """
    looked_at = range(len(samples)) if with_edits else np.flatnonzero(samples.index.reference_counts == 0).tolist()
    groups: dict[tuple[int, str], list[int]] = {}
    for sample in spread(looked_at, MOST_LOOKED_AT):
        part = int(samples.part_of[sample])
        _, _, from_folder = samples.index.texts(sample)
        shared_prompt = str(samples.compose(part, "", from_folder))
        groups.setdefault((part, shared_prompt), []).append(sample)
    subjects: list[ScoredSubject] = []
    for (part, shared_prompt), members in list(groups.items())[:MOST_SUBJECTS]:
        prompt = shared_prompt or words
        photos = []
        captions = []
        for sample in spread(members, MOST_PHOTOS):
            with suppress(BadSample):  # Training names it.
                pixels, _ = read_view(samples, sample, samples.view(sample, 0), cache, options, _MASK_DOWNSCALE)
                photos.append(Image.fromarray(pixels))
                captions.append(str(samples.caption(sample)))
        if not photos:
            continue
        if templates:
            prompts = fill_prompts(templates, prompt or captions[0], samples.parts[part].trigger)
        elif prompt:
            prompts = [f"{prompt} {scene}" for scene in SCENES]
        else:
            prompts = list(dict.fromkeys(captions))[: len(SCENES)]
        is_guessed = not prompt and any(map(has_placeholder, templates or ()))
        its_class = class_prompt or samples.parts[part].class_prompt
        name = prompt or samples.parts[part].label.rstrip("/")
        if any(one.name == name for one in subjects):
            name += f" ({len(subjects) + 1})"
        subjects.append(ScoredSubject(photos, captions, prompts, its_class, is_guessed, name))
    return subjects
