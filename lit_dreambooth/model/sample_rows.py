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
from lit_dreambooth.settings import SamplePrompt, SampleSettings
from lit_dreambooth.storage import redact

SAMPLED_PROMPTS = 2
"""By default, this many of the instance prompts are sampled, and this many of the class prompts."""


def pair_up(prompts: Sequence[SamplePrompt], references: Sequence[list[str]]) -> list[tuple[SamplePrompt, list[str]]]:
    """Gives each prompt with its references. A lone prompt, or a lone entry of references, serves all of the others."""
    if len(references) <= 1 or not prompts:
        return [(prompt, references[0] if references else []) for prompt in prompts]
    if len(prompts) not in (1, len(references)):
        raise UserError(
            f"samples.references has {len(references)} entries for {len(prompts)} prompts. Give one for each prompt, "
            "or one for all. Several references of one edit go into a list of their own, as in [[a.png, b.png]]."
        )
    return list(zip(cycle(prompts), references))


def _as_key(entry: SamplePrompt) -> str | dict[str, Any]:
    given = {name: value for name, value in vars(entry).items() if value is not None}
    return given if len(given) > 1 else entry.prompt


def _with_settings(name: str, entry: SamplePrompt) -> str:
    """Tells apart the rows of one prompt."""
    said = ["x".join(map(str, entry.size or ())), "" if entry.seed is None else f"seed {entry.seed}"]
    said.append(f"not {entry.negative_prompt}" if entry.negative_prompt else "")
    return f"{name} ({', '.join(filter(None, said))})" if any(said) else name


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
        entries = samples.entries
        if samples.prompts is None:
            instructions = [str(data.instances.caption(sample)) for sample in self._pairs[:1]]
            prompts = (instructions or data.prompts[:1]) if samples.references else data.prompts[:SAMPLED_PROMPTS]
            others = [] if samples.references else [*instructions, *data.class_prompts[:SAMPLED_PROMPTS]]
            entries = list(map(SamplePrompt, dict.fromkeys([*prompts, *others])))
        rows = []
        for entry, references in pair_up(entries, samples.reference_lists):
            subject_words = data.subject_words if samples.prompts is not None else []
            filled = [subjects.fill_prompts([entry.prompt], *words)[0] for words in subject_words] or [entry.prompt]
            rows += [(_as_key(replace(entry, prompt=prompt)), references) for prompt in dict.fromkeys(filled)]
        references_in_force: Any = [references for _, references in rows] if samples.references and rows else None
        return replace(samples, prompts=[prompt for prompt, _ in rows], references=references_in_force)

    @cached_property
    def _pairs(self) -> list[int]:
        """These are the first of the instance images that are edits."""
        return np.flatnonzero(self._data.instances.index.reference_counts)[:MOST_LOOKED_AT].tolist()

    def _on_training_pairs(self, entries: Sequence[SamplePrompt]) -> list[tuple[SamplePrompt, str, Edit | None]]:
        """A prompt is an instruction unless it is a class's or a plain image's. It takes the pairs that have it."""
        data = self._data
        instances = data.instances
        plain_images = np.flatnonzero(instances.index.reference_counts == 0)[:MOST_LOOKED_AT].tolist()
        plain = {*data.class_prompts, *(str(instances.caption(sample)) for sample in plain_images)}
        plain |= {str(instances.compose(part, "", "")) for part in set(instances.part_of[plain_images].tolist())}
        captions = {sample: str(instances.caption(sample)) for sample in self._pairs}
        plain -= set(captions.values())
        each = SAMPLED_PROMPTS if len({entry.prompt for entry in entries} - plain) == 1 else 1
        rows: list[tuple[SamplePrompt, str, Edit | None]] = []
        for entry in entries:
            prompt = entry.prompt
            own = [sample for sample, caption in captions.items() if caption == prompt]
            if prompt in plain:
                rows.append((entry, prompt, None))
                continue
            if entry.size:
                raise UserError(f"samples.prompts: {prompt!r} edits a pair, at its size. Give it samples.references.")
            pairs = edits.of_pairs(instances, (own or self._pairs)[:each], data.store, data.options, prompt)
            rows += [(entry, *pair) for pair in pairs.items()]
        return rows

    def _on_references(self, entry: SamplePrompt, references: list[str]) -> tuple[SamplePrompt, str, Edit | None]:
        if not references:
            return entry, entry.prompt, None
        name = edits.name_of(entry.prompt, [posixpath.basename(redact(path)) for path in references])
        size = (entry.size[0], entry.size[1]) if entry.size else None
        return entry, name, self._sampling.edit_of(entry.prompt, references, "samples.references", size)

    @cached_property
    def rows(self) -> dict[str, Edit | None]:
        """A grid has a row for each of these prompts, or names of edits."""
        samples = self.in_force()
        if not samples.references and self._data.is_indexed and self._pairs:
            found = self._on_training_pairs(samples.entries)
        else:
            found = [self._on_references(*pair) for pair in pair_up(samples.entries, samples.reference_lists)]
        rows: dict[str, Edit | None] = {}
        for entry, plain_name, edit in found:
            name = _with_settings(plain_name, entry)
            name += f" ({len(rows) + 1})" if samples.references and edit and name in rows else ""
            rows[name] = self._sampling.row_of(entry, samples, edit)
        return rows

    def check(self) -> None:
        """Refuses a prompt's bad settings and references. It reads no data."""
        samples = self._samples
        for pair in pair_up(
            [SamplePrompt("")] if samples.prompts is None else samples.entries, samples.reference_lists
        ):
            entry, _, edit = self._on_references(*pair)
            self._sampling.row_of(entry, samples, edit)

    def check_placeholders(self) -> None:
        """Call once the data is indexed."""
        if not self._data.subject_words and any(subjects.has_placeholder(one.prompt) for one in self._samples.entries):
            raise UserError(
                "samples.prompts hold {subject} or [trigger], but the images have only captions, so the subject's "
                "words are unknown. Set data.trigger, or write the words out."
            )
