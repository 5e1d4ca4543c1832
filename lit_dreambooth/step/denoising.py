"""The two sides of the loss: what the network predicts for noised images, and what it should predict."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.families.exchange import Exchange
from lit_dreambooth.families.inputs import POOLED, Inputs, cues_of
from lit_dreambooth.families.objectives import FlowMatching
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.step.prior import BasePredictor


class Denoising:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._base_copy: BasePredictor | None = None
        self._stand_in: Network | None = None
        self._exchange: Exchange | None = None
        self._targets_ahead: dict[MicroBatch, Tensor] = {}

    def noised(self, images: MicroBatch, noise_offset: float) -> tuple[Inputs, Tensor, Tensor]:
        """Gives the network's inputs, the target, and the timesteps' weights."""
        model = self._model
        moments = model.frozen.moments(images.pixels) if images.pixels is not None else images.moments
        assert moments is not None
        latents = model.family.draw_latents(moments, images.latent_draw)
        noise = images.noise + noise_offset * images.offset_draw if noise_offset else images.noise
        noisy, timesteps, target, time_weight = model.objective.add_noise(latents, noise, images.time_draw)

        text = images.text or images.tokens
        assert text is not None
        if images.text is None and not model.keys.train_text_encoder:
            text = model.frozen.embed(text)
        conditions = model.family.conditions(images.geometry, model.keys.guidance)
        encoded = images.reference_moments or {}
        if images.reference_pixels:
            encoded = {name: model.frozen.moments(pixels) for name, pixels in images.reference_pixels.items()}
        references = tuple(map(model.family.vae.mode, encoded.values()))
        inputs = Inputs(noisy, timesteps, text, conditions, None, self._exchange, self._later, references)

        if images in self._targets_ahead:
            target = self._targets_ahead[images]
        elif images.follows_base:
            target = self.base().targets(inputs, images.follows_base, target)
        return inputs, target, time_weight

    def _later(self) -> Iterator[Tensor]:
        """Foresees what `noised` will tell the network, step by step."""
        model = self._model
        data, objective, device = model.data, model.objective, model.parallel.root_device
        if not (data and model.attached and isinstance(objective, FlowMatching)):
            return
        reads_pooled = POOLED in model.family.embedding_shapes(1)
        pooled_of = cache(lambda caption: data.steps.text_of(caption)[POOLED].to(device))
        last_step = model.trainer.max_steps if model.trainer.max_steps >= 0 else sys.maxsize
        for number in range(model.trainer.global_step, last_step):
            cues = []
            for images in data.foresee(number):
                timesteps = objective.timesteps(images.time_draw.to(device), images.cells)
                conditions = model.family.conditions(images.geometry.to(device), model.keys.guidance)
                text = {POOLED: torch.cat([pooled_of(one) for one in images.captions])} if reads_pooled else {}
                cues.append(cues_of(timesteps, conditions, text))
            yield torch.cat(cues)

    def predict(self, inputs: Inputs) -> Tensor:
        if self._stand_in is not None:
            return self._stand_in(inputs)
        return self._model.parallel.forward(self._model.network, inputs)

    def base(self) -> BasePredictor:
        """Where all weights train, it loads a copy of the base on first use."""
        model = self._model
        parallel = model.parallel
        if self._stand_in is not None:  # A copy of the base would take as long as the network itself.
            return BasePredictor(self._stand_in, self._stand_in)
        if model.spec.lora:
            return BasePredictor(self.predict, model.network, parallel.gathers_weights)
        if self._base_copy is None:
            with torch.inference_mode(False):
                network = model.network_with({}).eval()
            if model.spec.frozen_loras:
                model.spec.frozen_loras.attach(network.denoiser, parallel.mixed.dtype, parallel.root_device)
            self._base_copy = BasePredictor(network)
        return self._base_copy

    def release_base(self) -> None:
        self._base_copy = None

    @contextmanager
    def targets_ahead(self, passes: Sequence[MicroBatch]) -> Iterator[None]:
        """Makes the base's predictions now, for a schedule that runs the network only once in each pass."""
        try:
            for images in passes:
                if images.follows_base and any(images.follows_base):
                    _, self._targets_ahead[images], _ = self.noised(images, self._model.keys.noise_offset)
            yield
        finally:
            self._targets_ahead.clear()

    @contextmanager
    def split(self, exchange: Exchange) -> Iterator[None]:
        """Meanwhile those ranks have the same images, and each computes a share of their tokens."""
        self._exchange = exchange
        try:
            yield
        finally:
            self._exchange = None

    @contextmanager
    def through(self, network: Network) -> Iterator[None]:
        """That network predicts meanwhile, with no strategy around it, so that a pass can be timed alone."""
        self._stand_in = network
        try:
            yield
        finally:
            self._stand_in = None
