"""The model that the `model` keys describe, as it is sampled from and exported. It knows no loss."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from lit_dreambooth.adapters.strength import at_strength
from lit_dreambooth.datamodule import DreamBoothDataModule
from lit_dreambooth.errors import UserError
from lit_dreambooth.export.card import Card
from lit_dreambooth.families.contract import Family
from lit_dreambooth.model import lightning_checkpoint, parking, sample_base, writing
from lit_dreambooth.model.generation import ImageGenerator
from lit_dreambooth.model.loading import LoadingModel
from lit_dreambooth.model.network import Network
from lit_dreambooth.optim.eval_weights import evaluating
from lit_dreambooth.parallel import internals, stock
from lit_dreambooth.parallel.strategy import Parallel, SingleDevice
from lit_dreambooth.quality import methods
from lit_dreambooth.quality.sampling import Sampler
from lit_dreambooth.quality.subjects import name_subject
from lit_dreambooth.settings import Method, SampleSettings
from lit_dreambooth.storage import shipped
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.weights.doubts import Doubt

log = logging.getLogger(__name__)


class Model(LoadingModel):
    scored_with: Sequence[Any] = ()
    """The stored run's scores were sampled with these steps, guidance scale, and any base and sampler."""

    def embed_prompts(self, prompts: Sequence[str]) -> None:
        """Call before the denoiser loads, since a large text encoder may not fit beside it."""
        if prompts and not self.train_text_encoder:
            for prompt in ("", *prompts):
                self.frozen.embed_prompt(prompt)

    def load_for_sampling(
        self, weights: Mapping[str, Lazy], prompts: Sequence[str], samples: SampleSettings | None = None
    ) -> None:
        """Loads a network that cannot train, and so takes less memory. `samples` may name another base for it."""
        if samples:
            self.check_sample_base(samples)
        for doubt in (*self.family.doubts, *self.precision_doubts()):
            log.warning(str(doubt))
        self.embed_prompts(prompts)
        self.release_frozen()
        self.network = self.network_with(weights, self.sampled_family(samples) if samples else None)

    def precision_doubts(self) -> list[Doubt]:
        if not (self.family.overflows_fp16 and self.parallel.mixed.dtype == torch.float16):
            return []
        fix = "Set trainer.precision to bf16-mixed, or to 32-true on a GPU that has no bf16."
        return [Doubt(f"{self.family.name} overflows fp16, which gives NaN.", fix, needs_new_run=False)]

    def check_strength(self, lora_scale: float) -> None:
        if lora_scale != 1 and not self.lora:
            raise UserError("lora_scale is an adapter's strength, and this model trained all weights. Leave it out.")

    def check_sample_base(self, samples: SampleSettings) -> None:
        methods.check(self.family, samples.sampler)
        if samples.base:
            sampled = self.sampled_family(samples)
            sample_base.check(sampled, self.family, self.lora, self.train_text_encoder)
            for doubt in sampled.doubts:
                log.warning(f"samples.base: {doubt.cause}")

    def _forget_addresses(self) -> None:
        """It is called before the frozen weights move."""

    @contextmanager
    def network_on(self, family: Family) -> Iterator[Network]:
        """Gives the LoRA as it is now, on that model. Call it on all ranks.

        The network that trains gives up its frozen weights meanwhile, unless it holds only a shard of them.
        """
        parallel = self.parallel
        with evaluating(self.network, parallel):
            trained = self.network.trained()
            lora = {name: Lazy.of(parallel.get_weight(weight).load().clone()) for name, weight in trained.items()}
        with ExitStack() as stack:
            if not parallel.shards_optimizer:
                self._forget_addresses()
                stored = self.empty_network(parallel.mixed.dtype).initial_weights(self.seed)
                stack.enter_context(parking.parked(self.network, stored))
            network = self.empty_network(parallel.mixed.dtype, family).freeze()
            stack.callback(parking.free_frozen_weights, network)  # Also if it loads only in part.
            parallel.ranks.together(lambda: self._fill(network, lora))
            yield network

    @property
    def square(self) -> tuple[int, int]:
        """The size of a sample, from the resolution that is trained at."""
        trained_at = self._card.settings.get("data.resolution") if self._card else None
        resolution = (self.data and self.data.largest_resolution) or trained_at or self.family.resolution
        side = resolution // self.family.size_multiple * self.family.size_multiple
        return side, side

    def resolved_samples(self, samples: SampleSettings, family: Family | None = None) -> SampleSettings:
        """Gives the settings with the sampled model's usual values in place of null."""
        family = family or self.sampled_family(samples)
        guidance, steps = family.usual_guidance, family.usual_steps
        if self.scored_with and list(self.scored_with[2:]) == [*filter(None, [samples.base, samples.sampler])]:
            steps, guidance = self.scored_with[:2]  # Later scores must be comparable with those.
        return samples.resolved(guidance, self.is_on_cpu, steps, family.sampling_steps)

    def sampler(self, samples: SampleSettings, family: Family | None = None) -> Sampler:
        samples = self.resolved_samples(samples, family)
        assert samples.steps is not None and samples.guidance_scale is not None
        return Sampler(family or self.sampled_family(samples), samples.steps, samples.guidance_scale, samples.sampler)

    def generator(self, network: Network | None = None) -> ImageGenerator:
        """Gives what samples from that network, or from the module's own, on all ranks together."""
        return ImageGenerator(
            network or self.network, self.frozen, self.parallel, self.release_frozen, network is not None
        )

    def _ready(self) -> Parallel:
        """Loads the network if nothing has, and brings it back from the host, where a stock Trainer leaves it."""
        parallel = self.parallel
        if not hasattr(self, "network"):
            self.configure_model()
        if isinstance(parallel, stock.StockAdapter) and self.device != parallel.root_device:
            self.to(parallel.root_device)
            internals.move_optimizers(parallel.optimizers, parallel.root_device)
        return parallel

    def with_subject(self, templates: Sequence[str]) -> list[str]:
        """Puts the words that the model was trained with in the place of {subject} and [trigger]."""
        settings = self.card.settings
        return name_subject(
            templates, settings.get("data.instance_prompt"), settings.get("data.trigger"), self.card.triggers
        )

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
    ) -> list[Image]:
        """Samples `count` images of each prompt, from `seed` up. Under a sharded strategy, call it on all ranks.

        `size` is the width and the height, and `lora_scale` the adapter's strength. What is None takes the default of
        the `samples` keys.
        """
        negative_prompt, *prompts = self.with_subject(
            [negative_prompt, *([prompt] if isinstance(prompt, str) else prompt)]
        )
        if any(side % self.family.size_multiple for side in size or ()):
            raise UserError(f"size is {size}, but its sides must be multiples of {self.family.size_multiple}.")
        if count < 1:
            raise UserError(f"count is {count}, but must be at least 1.")
        self.check_strength(lora_scale)
        strategy = self._ready()
        if strategy.ranks.size > 1 and not strategy.shards_optimizer:
            optimizers = strategy.optimizers
            strategy = SingleDevice(strategy.root_device, precision_plugin=strategy.mixed)
            strategy.optimizers = optimizers
        generator = ImageGenerator(self.network, self.frozen, strategy, self.release_frozen)
        samples = SampleSettings(steps=steps, guidance_scale=guidance_scale, sampler=sampler)
        method = self.sampler(samples, self.network.family)
        method.check_negative(negative_prompt)
        wanted = dict.fromkeys(prompts, range(seed, seed + count))
        with at_strength(self.network, lora_scale):
            images = generator.generate(wanted, method, size or self.square, negative_prompt)
        return [image for prompt in prompts for image in images[prompt]]

    @property
    def card(self) -> Card:
        """What the model says of itself: its prompts, its steps and its settings."""
        return self._card or Card(self.base, [""], 0, self.training_keys())

    def note_training(self, data: DreamBoothDataModule) -> None:
        settings = {"seed_everything": self.seed, **self.training_keys(), **data.training_keys()}
        self._card = Card(self.base, data.prompts, self.card.step, settings, data.triggers)

    def note_step(self, step: int) -> None:
        self._card = replace(self.card, step=step)

    def facts(self) -> dict[str, Any]:
        """Gives what a checkpoint must hold besides tensors. `take_up_facts` reads it."""
        return {"seed": self.seed, "card": asdict(self.card)}

    def take_up_facts(self, facts: Mapping[str, Any]) -> None:
        self.seed = facts["seed"]
        self._card = Card(**{**facts["card"], "base": self.base})

    def export(self, path: str | os.PathLike[str], ema: bool = False) -> None:
        """Writes into that folder what a run's model/ holds, or with `ema` its model-ema/. Call it on all ranks."""
        strategy = self._ready()
        strategy.settle()
        sections, _ = lightning_checkpoint.sections_of(self.network, strategy)
        weights = sections.get("ema" if ema else "weights")
        if not weights:
            raise UserError("There is no moving average to export. Train with ema_decay, or leave out `ema`.")
        if strategy.shards_optimizer:
            gathered = lightning_checkpoint.on_first_host(weights, strategy)
            weights = {name: Lazy.of(weight) for name, weight in gathered.items()}
        strategy.ranks.first(lambda: self.write(os.fspath(path), weights))

    def write(self, location: str, weights: Mapping[str, Lazy]) -> None:
        """Writes those trained weights as this model's."""
        out = writing.open_destination(location, is_lora=bool(self.lora))
        for key, source in self.locations():
            if not out.is_remote and Path(out.root).resolve() == Path(shipped.resolve(source)).resolve():
                raise UserError(f"{location} is the model's own {key}. Export to another folder.")
        writing.write_model(out, "", self.family, weights, self.lora, self.card)
