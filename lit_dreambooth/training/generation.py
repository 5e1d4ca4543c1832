"""Images from the network as it is now, shared out over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from PIL.Image import Image

from lit_dreambooth.families.contract import Text
from lit_dreambooth.parallel.strategy import Parallel
from lit_dreambooth.process.console import progress
from lit_dreambooth.quality.sampling import Sampler, images_at_once
from lit_dreambooth.training.compiling import eager
from lit_dreambooth.training.eval_weights import evaluating
from lit_dreambooth.training.frozen import FrozenBase
from lit_dreambooth.training.network import Network

# Class images take the seeds from 0 up; a grid must not show the very images that were trained on.
FIRST_SEED = 1_000_000


def seeds_for(prompts: Sequence[str], count: int, first: int = FIRST_SEED) -> dict[str, range]:
    return {
        prompt: range(first + n * count, first + (n + 1) * count) for n, prompt in enumerate(dict.fromkeys(prompts))
    }


class ImageGenerator:
    def __init__(self, network: Network, frozen: FrozenBase, strategy: Parallel, release: Callable[[], None]) -> None:
        """`release` frees the frozen models that training does not need."""
        self.network, self.frozen, self.strategy, self.release = network, frozen, strategy, release

    def _text(self, prompt: str) -> Text:
        return self.frozen.tokenize([prompt]) if self.network.encoders else self.frozen.embed_prompt(prompt)

    def generate(
        self, wanted: Mapping[str, Sequence[int]], sampler: Sampler, size: tuple[int, int], negative: str = ""
    ) -> dict[str, list[Image]]:
        """An image for each prompt's seeds. Call on all ranks; all get every image."""
        for prompt in (negative, *wanted):
            self._text(prompt)
        self.release()
        try:
            pairs = [(prompt, seed) for prompt, seeds in wanted.items() for seed in seeds]
            with evaluating(self.network, self.strategy), eager():
                images = iter(self._in_rounds(pairs, sampler, size, negative))
        finally:
            self.release()
        return {prompt: [next(images) for _ in seeds] for prompt, seeds in wanted.items()}

    def _in_rounds(
        self, pairs: list[tuple[str, int]], sampler: Sampler, size: tuple[int, int], negative: str
    ) -> list[Image]:
        """A sharded network needs all ranks in each round, so spare ones repeat another's work."""
        strategy, ranks = self.strategy, self.strategy.ranks
        at_once = min(images_at_once(size), -(-len(pairs) // strategy.dp_size))
        batches = [pairs[start : start + at_once] for start in range(0, len(pairs), at_once)]
        network = partial(strategy.forward, self.network)
        images: list[Image] = []
        with progress(len(pairs), "Sampling", "images") as shown:
            for first in range(0, len(batches), strategy.dp_size):
                spare, made = first + strategy.dp_rank >= len(batches), []
                if not spare or strategy.equal_passes:
                    prompts, seeds = zip(*batches[min(first + strategy.dp_rank, len(batches) - 1)], strict=True)
                    rows = [self._text(prompt) for prompt in (negative,) * len(prompts) + prompts]
                    both = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
                    latents = sampler.sample(network, both, seeds, size, strategy.root_device, blank=not negative)
                    made = [] if spare or ranks.rank % strategy.tp_size() else self.frozen.decode(latents)
                for theirs in ranks.gather(made):
                    images += theirs
                    shown.update(len(theirs))
        return images
