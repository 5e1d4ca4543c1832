"""The base's frozen parts. They are no children of the module, which would broadcast, shard and save them."""

import gc
import hashlib
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from lit_dreambooth.families.components import fill, load_frozen
from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.process import gpu
from lit_dreambooth.quality.sampling import Sampler, images_at_once
from lit_dreambooth.training.network import Network, autocast

TILE_CELLS = 32
"""A tile of the decoder has so many latent cells along each side."""
WHITE = 255
MID_GREY = WHITE / 2


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class FrozenBase:
    """Each part loads on first use, and `release` frees it. This is the data layer's `Base`."""

    def __init__(
        self,
        family: Family,
        tokenizers: Tokenizers,
        sampler: Sampler,
        dtype: torch.dtype,
        trains_text: bool,
        quantized: bool,
    ) -> None:
        self.family = family
        self.tokenizers = tokenizers
        self.sampler = sampler
        self.dtype = dtype
        self.trains_text = trains_text
        self.quantized = quantized
        self.latent_channels = family.latent_channels
        self.downscale = family.downscale
        self.token_limit = tokenizers.limit
        shapes = family.embedding_shapes(tokenizers.length)
        self.caption_bytes = dtype.itemsize * sum(map(math.prod, shapes.values()))
        self._prompts: dict[str, Text] = {}
        self.device = torch.device("cpu")
        self._loaded: dict[str, Any] = {}

    def _part(self, component: str) -> Any:
        if component not in self._loaded:
            if component in self.family.text_encoders:  # It may not fit beside the maker of the class images.
                self._keep(set(self._loaded) - {self.family.denoiser})
            self._loaded[component] = self._load(component)
        return self._loaded[component]

    def _load(self, component: str) -> nn.Module:
        if component != self.family.denoiser:
            return load_frozen(self.family, component, self.family.frozen_dtype(component, self.dtype), self.device)
        network = Network(self.family, train_text=False, lora=None, dtype=self.dtype, quantized=self.quantized).freeze()
        weights = network.prepare(network.initial_weights(seed=0), self.device)
        fill(network, weights, self.device)
        return network.to(self.device).eval()

    def release(self, keep_vae: bool = False, keep_text_encoders: bool = False) -> None:
        kept = ["vae"] if keep_vae else []
        if keep_text_encoders:
            kept.extend(self.family.text_encoders)
        self._keep(kept)

    def _keep(self, kept: Collection[str]) -> None:
        if set(self._loaded) - set(kept):
            self._loaded = {name: part for name, part in self._loaded.items() if name in kept}
            gc.collect()
            gpu.empty_cache()

    # These keys name the cache's entries. Class images are among them, and their names enter a run's fingerprint.

    def image_key(self) -> str:
        return _key(self.family.source.digest("vae"))

    def _text_digest(self) -> str:
        return self.family.source.digest(*self.family.text_encoders, *self.family.text_encoders.values())

    def text_key(self) -> str:
        family = self.family
        return _key(family.pipelines[0], self._text_digest(), self.tokenizers.limit, family.text.cache_key, self.dtype)

    def generation_key(self) -> str:
        models = self.family.source.digest(self.family.denoiser, "vae", "scheduler")
        settings = self.family.prediction_type, self.sampler.steps, self.sampler.guidance_scale, self.tokenizers.limit
        return _key(models, self._text_digest(), settings, self.quantized)

    # Images and captions are encoded one at a time, so that a result never depends on its batch.

    @torch.no_grad()
    def moments(self, pixels: Tensor) -> Tensor:
        """Turns uint8 (n, height, width, 3) into the VAE's means and log-variances, on the device."""
        images = (pixels.to(self.device).permute(0, 3, 1, 2) / MID_GREY - 1).contiguous()
        return torch.cat([self.family.vae.encode(self._part("vae"), image[None]) for image in images])

    @torch.no_grad()
    def embed(self, tokens: Text) -> Text:
        encoders = {name: self._part(name) for name in self.family.text_encoders}
        rows = []
        with autocast(self.device, self.dtype):
            for row in range(len(next(iter(tokens.values())))):
                one = {name: ids[row : row + 1].to(self.device) for name, ids in tokens.items()}
                rows.append(self.family.embed(encoders, one))
        return {name: torch.cat([row[name] for row in rows]).to(self.dtype) for name in rows[0]}

    def embed_prompt(self, prompt: str) -> Text:
        """The result is kept on the host, so that the text encoders are needed once."""
        if prompt not in self._prompts:
            self._prompts[prompt] = {name: value[None] for name, value in self.encode_caption(prompt).items()}
        return self._prompts[prompt]

    def encode_image(self, pixels: Tensor) -> Tensor:
        return self.moments(pixels[None])[0].cpu()

    def encode_caption(self, caption: str) -> Text:
        return {name: value[0].cpu() for name, value in self.embed(self.tokenize([caption])).items()}

    def tokenize(self, captions: Sequence[str]) -> Text:
        return self.tokenizers(captions)

    def count_tokens(self, caption: str) -> int:
        return self.tokenizers.count(caption)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Image.Image]:
        images = []
        for latent in self.family.vae.denormalize(latents):
            pixels = self._decode_one(latent[None])[0]
            levels = ((pixels.nan_to_num() + 1) * MID_GREY).round().clamp(0, WHITE).byte()
            images.append(Image.fromarray(levels.permute(1, 2, 0).cpu().numpy()))
        return images

    def _decode_one(self, latent: Tensor) -> Tensor:
        model = self._part("vae")
        with suppress(torch.OutOfMemoryError):
            return self.family.vae.decode(model, latent)
        # Beside a training state that fills the device, smaller tiles may still fit.
        return self.family.vae.decode_in_tiles(model, latent, TILE_CELLS)

    def generate(self, prompt: str, seeds: Sequence[int], size: tuple[int, int]) -> list[Image.Image]:
        rows = [self.embed_prompt(""), self.embed_prompt(prompt)]
        both = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        self._keep(["vae", self.family.denoiser])
        count = images_at_once(size)
        images = []
        for start in range(0, len(seeds), count):
            some = seeds[start : start + count]
            text = {name: value.repeat_interleave(len(some), dim=0) for name, value in both.items()}
            latents = self.sampler.sample(self._part(self.family.denoiser), text, some, size, self.device)
            images += self.decode(latents)
        return images
