"""What a run's grids show: prompts, and edits of the user's references or of training pairs."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np

from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.model.sampling import Sampling
from lit_dreambooth.quality import edits, subjects
from lit_dreambooth.quality.edits import Edit
from lit_dreambooth.quality.subjects import MOST_LOOKED_AT
from lit_dreambooth.settings import SampleSettings
from lit_dreambooth.storage import redact

SAMPLED_PROMPTS = 2
"""By default, this many of the instance prompts are sampled, and this many of the class prompts."""


def pair_up(prompts: Sequence[str], references: Sequence[list[str]]) -> list[tuple[str, list[str]]]:
    """Gives each prompt with its references. A lone prompt, or a lone entry of references, serves all of the others."""
    if len(references) <= 1 or not prompts:
        return [(prompt, references[0] if references else []) for prompt in prompts]
    if len(prompts) not in (1, len(references)):
        raise UserError(
            f"samples.references has {len(references)} entries for {len(prompts)} prompts. Give one for each prompt, "
            "or one for all. Several references of one edit go into a list of their own, as in [[a.png, b.png]]."
        )
    return list(zip(cycle(prompts), references))


class SampleRows:
    """The `samples` keys, applied to a run's data."""

    def __init__(self, sampling: Sampling, data: DreamBoothDataModule, samples: SampleSettings) -> None:
        self._sampling = sampling
        self._data = data
        self._samples = samples

    def in_force(self) -> SampleSettings:
        """Gives the `samples` keys with values in place of null. The prompts are known once the data is indexed.

        If there are `references`, each prompt then has its own entry.
        """
        samples = self._sampling.resolved_samples(self._samples)
        data = self._data
        if not data.is_indexed:
            return samples
        prompts = samples.prompts
        if prompts is None:
            instructions = [str(data.instances.caption(sample)) for sample in self._pairs[:1]]
            prompts = (instructions or data.prompts[:1]) if samples.references else data.prompts[:SAMPLED_PROMPTS]
            others = [] if samples.references else [*instructions, *data.class_prompts[:SAMPLED_PROMPTS]]
            prompts = list(dict.fromkeys([*prompts, *others]))
        rows = []
        for template, references in pair_up(prompts, samples.reference_lists):
            subject_words = data.subject_words if samples.prompts is not None else []
            filled = [subjects.fill_prompts([template], *words)[0] for words in subject_words] or [template]
            rows += [(prompt, references) for prompt in dict.fromkeys(filled)]
        references_in_force: Any = [references for _, references in rows] if samples.references and rows else None
        return replace(samples, prompts=[prompt for prompt, _ in rows], references=references_in_force)

    @cached_property
    def _pairs(self) -> list[int]:
        """These are the first of the instance images that are edits."""
        return np.flatnonzero(self._data.instances.index.reference_counts)[:MOST_LOOKED_AT].tolist()

    def _on_training_pairs(self, prompts: Sequence[str]) -> dict[str, Edit | None]:
        """A prompt is an instruction unless it is a class's or a plain image's. It takes the pairs that have it."""
        data = self._data
        instances = data.instances
        plain_images = np.flatnonzero(instances.index.reference_counts == 0)[:MOST_LOOKED_AT].tolist()
        plain = {*data.class_prompts, *(str(instances.caption(sample)) for sample in plain_images)}
        plain |= {str(instances.compose(part, "", "")) for part in set(instances.part_of[plain_images].tolist())}
        captions = {sample: str(instances.caption(sample)) for sample in self._pairs}
        plain -= set(captions.values())
        each = SAMPLED_PROMPTS if len(set(prompts) - plain) == 1 else 1
        rows: dict[str, Edit | None] = {}
        for prompt in prompts:
            own = [sample for sample, caption in captions.items() if caption == prompt]
            if prompt in plain:
                rows[prompt] = None
            else:
                rows |= edits.of_pairs(instances, (own or self._pairs)[:each], data.store, data.options, prompt)
        return rows

    @cached_property
    def rows(self) -> dict[str, Edit | None]:
        """A grid has a row for each of these prompts, or names of edits."""
        samples = self.in_force()
        if not samples.references and self._data.is_indexed and self._pairs:
            return self._on_training_pairs(samples.prompts or ())
        rows: dict[str, Edit | None] = {}
        for prompt, references in pair_up(samples.prompts or (), samples.reference_lists):
            if not references:
                rows[prompt] = None
                continue
            name = edits.name_of(prompt, [posixpath.basename(redact(path)) for path in references])
            name += f" ({len(rows) + 1})" if name in rows else ""
            rows[name] = self._sampling.edit_of(prompt, references, "samples.references")
        return rows

    def check_references(self) -> None:
        """Reads the images of `samples.references`, and no data."""
        samples = self._samples
        for _, references in pair_up([""] if samples.prompts is None else samples.prompts, samples.reference_lists):
            if references:
                self._sampling.edit_of("", references, "samples.references")

    def check_placeholders(self) -> None:
        """Call once the data is indexed."""
        if not self._data.subject_words and any(map(subjects.has_placeholder, self._samples.prompts or ())):
            raise UserError(
                "samples.prompts hold {subject} or [trigger], but the images have only captions, so the subject's "
                "words are unknown. Set data.trigger, or write the words out."
            )
