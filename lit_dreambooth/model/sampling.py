"""Sampling from a model: its settings, the base that it is sampled on, and the images."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from lit_dreambooth.adapters.strength import at_strength
from lit_dreambooth.errors import UserError
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model import building, parking, sample_base
from lit_dreambooth.model.generation import ImageGenerator
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.parallel.strategy import SingleDevice
from lit_dreambooth.quality import methods
from lit_dreambooth.quality.edits import Edit, Picture
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.quality.subjects import name_subject
from lit_dreambooth.settings import Method, SamplePrompt, SampleSettings
from lit_dreambooth.storage.tensorfile import Lazy

log = logging.getLogger(__name__)

WHITE = (255, 255, 255)


class Sampling:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.scored_with: Sequence[Any] = ()
        """The stored run's scores were sampled with these steps, guidance scale, and any base and sampler."""

    def check_strength(self, lora_scale: float) -> None:
        if lora_scale != 1 and not self._model.spec.lora:
            raise UserError("lora_scale is an adapter's strength, and this model trained all weights. Leave it out.")

    def check_sample_base(self, samples: SampleSettings) -> None:
        model = self._model
        methods.check(model.family, samples.sampler)
        if samples.base:
            sampled = model.spec.sampled_family(samples)
            sample_base.check(sampled, model.family, model.spec.lora, model.keys.train_text_encoder)
            for doubt in sampled.doubts:
                log.warning(f"samples.base: {doubt.cause}")

    def resolved_samples(self, samples: SampleSettings, family: Family | None = None) -> SampleSettings:
        """Gives the settings with the sampled model's usual values in place of null."""
        family = family or self._model.spec.sampled_family(samples)
        guidance, steps = family.usual_guidance, family.usual_steps
        if self.scored_with and list(self.scored_with[2:]) == [*filter(None, [samples.base, samples.sampler])]:
            steps, guidance = self.scored_with[:2]  # Later scores must be comparable with those.
        return samples.resolved(guidance, self._model.is_on_cpu, steps, family.sampling_steps)

    def sampler(self, samples: SampleSettings, family: Family | None = None) -> Sampler:
        family = family or self._model.spec.sampled_family(samples)
        samples = self.resolved_samples(samples, family)
        assert samples.steps is not None and samples.guidance_scale is not None
        return Sampler(family, samples.steps, samples.guidance_scale, samples.sampler)

    def with_subject(self, templates: Sequence[str]) -> list[str]:
        """Puts the words that the model was trained with in the place of {subject} and [trigger]."""
        card = self._model.card
        prompt, trigger = card.settings.get("data.instance_prompt"), card.settings.get("data.trigger")
        return name_subject(templates, prompt, trigger, card.triggers or card.prompts)

    def edit_of(
        self, prompt: str, references: Sequence[Picture], key: str, size: tuple[int, int] | None = None
    ) -> Edit:
        """Sizes the references as training does. `key` names them in errors."""
        model = self._model
        if refusal := model.editing.refusal(key, len(references)):
            raise UserError(refusal)
        background = model.data.options.background if model.data else WHITE
        multiple = model.family.size_multiple
        return Edit.of(prompt, references, key, size, model.square[0], multiple, model.editing.enlarges, background)

    def row_of(self, entry: SamplePrompt, samples: SampleSettings, edit: Edit | None) -> Edit | None:
        """Gives a prompt, or its edit, with what it sets for itself. A plain prompt that sets nothing is None."""
        multiple = self._model.family.size_multiple
        if any(side % multiple for side in entry.size or ()):
            raise UserError(f"samples.prompts: the size {entry.size} must be multiples of {multiple}. Round it.")
        if entry.negative_prompt:
            self.sampler(samples).check_negative(entry.negative_prompt)
        if edit is None and entry == SamplePrompt(entry.prompt):
            return None
        width, height = entry.size or self._model.square
        edit = edit or Edit(entry.prompt, (), (width, height))
        return replace(edit, negative=entry.negative_prompt or "", seed=entry.seed)

    def edits_of(
        self, prompts: Sequence[str], references: Sequence[Picture], size: tuple[int, int] | None
    ) -> dict[str, Edit]:
        """Gives each prompt's edit of the same references, or none if there are none."""
        if isinstance(references, str | os.PathLike | Image):
            references = [references]
        if not references:
            return {}
        edit = self.edit_of("", references, "The edit", size)
        return {prompt: replace(edit, prompt=prompt) for prompt in prompts}

    def embed_prompts(self, prompts: Sequence[str], edits: Mapping[str, Edit] | None = None) -> None:
        """Call before the denoiser loads, since a large text encoder may not fit beside it.

        A prompt that is among the `edits` is that edit's name.
        """
        for name in prompts:
            frozen = self._model.frozen
            edit = (edits or {}).get(name)
            if edit:
                frozen.reference_latents(edit)
            if not self._model.keys.train_text_encoder:
                frozen.embed_prompt(edit.negative if edit else "", edit)
                frozen.embed_prompt(edit.prompt if edit else name, edit)

    def load(
        self, weights: Mapping[str, Lazy], prompts: Sequence[str], samples: SampleSettings, edits: Mapping[str, Edit]
    ) -> None:
        """Loads a network that cannot train, and so takes less memory. `samples` may name another base for it."""
        model = self._model
        self.check_sample_base(samples)
        for doubt in (*model.family.doubts, *model.precision_doubts()):
            log.warning(str(doubt))
        self.embed_prompts(prompts, edits)
        model.release_frozen()
        model.network = model.network_with(weights, model.spec.sampled_family(samples))

    @contextmanager
    def _network_on(self, family: Family) -> Iterator[Network]:
        """Gives the LoRA as it is now, on that model.

        The network that trains gives up its frozen weights meanwhile, unless it holds only a shard of them.
        """
        model = self._model
        parallel = model.parallel
        with evaluating(model.network, parallel):
            trained = model.network.trained()
            lora = {name: Lazy.of(parallel.get_weight(weight).load().clone()) for name, weight in trained.items()}
        with ExitStack() as stack:
            if not parallel.shards_optimizer:
                if model.before_weights_move:
                    model.before_weights_move()
                stored = model.empty_network(parallel.mixed.dtype).initial_weights(model.seed)
                stack.enter_context(parking.parked(model.network, stored))
            network = model.empty_network(parallel.mixed.dtype, family).freeze()
            stack.callback(parking.free_frozen_weights, network)  # Also if it loads only in part.
            parallel.ranks.together(
                lambda: building.for_sampling(network, network.initial_weights(model.seed) | lora, parallel.root_device)
            )
            yield network

    def images(
        self,
        wanted: Mapping[str, Sequence[int]],
        samples: SampleSettings,
        network: Network | None = None,
        edits: Mapping[str, Edit] | None = None,
        steps: int | None = None,
    ) -> dict[str, list[Image]]:
        """Samples each prompt's seeds from that network, or from the model's own on `samples.base`.

        Call it on all ranks, which share the work.
        """
        model = self._model
        sampler = self.sampler(samples)
        sampler = replace(sampler, steps=steps or sampler.steps)
        with ExitStack() as stack:
            if network is None and model.network.family is not sampler.family:
                network = stack.enter_context(self._network_on(sampler.family))
            generator = ImageGenerator(
                network or model.network, model.frozen, model.parallel, model.release_frozen, network is not None
            )
            return generator.generate(wanted, sampler, model.square, edits=edits)

    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        count: int = 1,
        seed: int = 0,
        steps: int | None = None,
        guidance_scale: float | None = None,
        size: tuple[int, int] | None = None,
        negative_prompt: str = "",
        sampler: Method | None = None,
        lora_scale: float = 1.0,
        references: Sequence[Picture] = (),
    ) -> list[Image]:
        """Samples `count` images of each prompt, from `seed` up. Only a sharded strategy needs all ranks for it.

        `size` is the width and the height, and `lora_scale` the adapter's strength. What is None takes the default of
        the `samples` keys. With `references`, which are images or their paths, each prompt says how to edit them, and
        the default size has the first one's shape.
        """
        model = self._model
        negative, *prompts = self.with_subject([negative_prompt, *([prompt] if isinstance(prompt, str) else prompt)])
        if any(side % model.family.size_multiple for side in size or ()):
            raise UserError(f"size is {size}, but its sides must be multiples of {model.family.size_multiple}.")
        if count < 1:
            raise UserError(f"count is {count}, but must be at least 1.")
        self.check_strength(lora_scale)
        samples = SampleSettings(steps=steps, guidance_scale=guidance_scale, sampler=sampler)
        method = self.sampler(samples, model.network.family)
        method.check_negative(negative)

        strategy = model.parallel
        if strategy.ranks.size > 1 and not strategy.shards_optimizer:
            strategy = SingleDevice(strategy.root_device, precision_plugin=strategy.mixed)
            strategy.optimizers = model.parallel.optimizers
        generator = ImageGenerator(model.network, model.frozen, strategy, model.release_frozen)
        wanted = dict.fromkeys(prompts, range(seed, seed + count))
        edits = self.edits_of(prompts, references, size)
        with at_strength(model.network, lora_scale):
            images = generator.generate(wanted, method, size or model.square, negative, edits)
        return [image for prompt in prompts for image in images[prompt]]
