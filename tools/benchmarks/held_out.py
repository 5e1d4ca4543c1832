"""The drawn world's held-out loss, computed with diffusers alone on fixed noise."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from PIL.Image import Image
from safetensors.torch import load_file

import drawn_world as world

PICTURES = 256


class HeldOut:
    """New pictures of one size, which no run has seen. By default they are square, and show the subject."""

    def __init__(self, base: Path | str, pictures: Sequence[tuple[Image, str]] | None = None) -> None:
        self.pipeline = StableDiffusionPipeline.from_pretrained(base)
        images, captions = zip(*(pictures or world.subject_pictures(PICTURES, seed=99)), strict=True)
        pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2) / 127.5 - 1
        vae, scheduler = self.pipeline.vae, self.pipeline.scheduler
        with torch.no_grad():
            latents = vae.encode(pixels).latent_dist.mean * vae.config.scaling_factor
        noise = torch.randn(latents.shape, generator=torch.Generator().manual_seed(0))
        self.times = torch.linspace(0, 999, len(images)).long()
        self.noisy = scheduler.add_noise(latents, noise, self.times)
        self.target = scheduler.get_velocity(latents, noise, self.times)
        self.tokens = self.pipeline.tokenizer(list(captions), padding="max_length", return_tensors="pt").input_ids
        self.of_base = self._loss()

    @torch.no_grad()
    def _loss(self) -> float:
        text = self.pipeline.text_encoder(self.tokens).last_hidden_state
        return float((self.pipeline.unet(self.noisy, self.times, text).sample - self.target).square().mean())

    def gain(self, weights: Path, prefix: str = "") -> float:
        """Over the base, of a checkpoint's weights, or of a component's with its name as the prefix."""
        for name, value in load_file(weights).items():
            component, name = (prefix + name).split(".", 1)
            getattr(self.pipeline, component).get_parameter(name).data.copy_(value)
        return self.of_base - self._loss()

    def gain_of_lora(self, folder: Path) -> float:
        """Over the base, of the LoRA that a run wrote into that folder."""
        self.pipeline.load_lora_weights(folder)
        gain = self.of_base - self._loss()
        self.pipeline.unload_lora_weights()
        return gain
