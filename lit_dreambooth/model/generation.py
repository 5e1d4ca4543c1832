"""Images from the network as it is now, shared out over the ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from lit_dreambooth.adapters.frozen_lora import without_frozen_loras
from lit_dreambooth.families.text import Text
from lit_dreambooth.model.frozen import FrozenBase
from lit_dreambooth.model.network import Network
from lit_dreambooth.model.transforms.compiling import eager
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.quality.edits import Edit
from lit_dreambooth.quality.sampling import Sampler, images_at_once
from lit_dreambooth.system.console import progress

# Class images take the seeds from 0 up; a grid must not show the very images that were trained on.
FIRST_SEED = 1_000_000


def seeds_for(prompts: Sequence[str], count: int, first: int = FIRST_SEED) -> dict[str, range]:
    """Gives each distinct prompt `count` seeds of its own."""
    seeds = {}
    for number, prompt in enumerate(dict.fromkeys(prompts)):
        start = first + number * count
        seeds[prompt] = range(start, start + count)
    return seeds


class _Job(NamedTuple):
    name: str
    prompt: str
    seed: int
    edit: Edit | None


class ImageGenerator:
    def __init__(
        self,
        network: Network,
        frozen: FrozenBase,
        strategy: Parallel,
        release: Callable[[], None],
        is_apart: bool = False,
    ) -> None:
        """`release` frees the frozen models that training does not need. The strategy does not run a network apart."""
        self.is_apart = is_apart
        self.network = network
        self.frozen = frozen
        self.strategy = strategy
        self.release = release

    def _text(self, prompts: Sequence[str], edits: Sequence[Edit | None]) -> Text:
        return self.frozen.tokenize(prompts) if self.network.encoders else self.frozen.embed_together(prompts, edits)

    def generate(
        self,
        wanted: Mapping[str, Sequence[int]],
        sampler: Sampler,
        size: tuple[int, int],
        negative: str = "",
        edits: Mapping[str, Edit] | None = None,
    ) -> dict[str, list[Image]]:
        """Generates an image for each of each prompt's seeds. Call it on all ranks; all get every image.

        A key of `wanted` that is among the `edits` is no prompt, but that edit's name.
        """
        # All is encoded first, so that the encoders can leave the device before sampling.
        alike: dict[tuple[str, tuple[tuple[int, int], ...]], list[_Job]] = {}
        for name, seeds in wanted.items():
            edit = (edits or {}).get(name)
            prompt = edit.prompt if edit else name
            its_negative = (edit and edit.negative) or negative
            self._text([its_negative, prompt], [edit, edit])
            if edit:
                self.frozen.reference_latents(edit)
            jobs = alike.setdefault((its_negative, edit.shape if edit else (size,)), [])
            jobs += [_Job(name, prompt, seed, edit) for seed in seeds]
        self.release()
        images: dict[str, list[Image]] = {name: [] for name in wanted}
        try:
            with evaluating(self.network, self.strategy), without_frozen_loras(self.network), eager():
                for (its_negative, (its_size, *_)), jobs in alike.items():
                    for job, image in zip(jobs, self._in_rounds(jobs, sampler, its_size, its_negative), strict=True):
                        images[job.name].append(image)
        finally:
            self.release()
        return images

    def _sample(self, jobs: list[_Job], sampler: Sampler, size: tuple[int, int], negative: str) -> Tensor:
        _, prompts, seeds, edits = zip(*jobs, strict=True)
        # Guidance takes the negative prompt's rows first, and then the prompts' own.
        text = self._text((negative,) * len(prompts) + prompts, edits + edits)
        latents = [self.frozen.reference_latents(edit) for edit in edits if edit and edit.references]
        references = [torch.cat(same_place) for same_place in zip(*latents, strict=True)]
        network = self.network if self.is_apart else partial(self.strategy.forward, self.network)
        return sampler.sample(network, text, seeds, size, self.strategy.root_device, not negative, references)

    def _in_rounds(self, jobs: list[_Job], sampler: Sampler, size: tuple[int, int], negative: str) -> list[Image]:
        """A sharded network needs all ranks in each round, so spare ones repeat another's work."""
        strategy = self.strategy
        ranks = strategy.ranks
        at_once = min(images_at_once(size), math.ceil(len(jobs) / strategy.dp_size))
        batches = [jobs[start : start + at_once] for start in range(0, len(jobs), at_once)]
        images: list[Image] = []

        def take_turn(number: int) -> list[Image]:
            if number >= len(batches):
                if strategy.equal_passes:
                    self._sample(batches[-1], sampler, size, negative)
                return []
            latents = self._sample(batches[number], sampler, size, negative)
            return self.frozen.decode(latents) if strategy.leads_its_images else []

        with progress(len(jobs), "Sampling", "images") as shown:
            for first in range(0, len(batches), strategy.dp_size):
                made = ranks.together(partial(take_turn, first + strategy.dp_rank))
                for theirs in ranks.gather(made):
                    images += theirs
                    shown.update(len(theirs))
        return images
