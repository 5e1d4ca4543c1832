"""The base's frozen parts. They are no children of the module, which would broadcast, shard and save them."""

import gc
import hashlib
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from lit_dreambooth.families.components import fill, load_frozen
from lit_dreambooth.families.contract import Family, Text
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.process import gpu
from lit_dreambooth.quality.sampling import Sampler, images_at_once
from lit_dreambooth.training.network import Network, autocast, frozen_dtype

TILE_CELLS = 32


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
        self.family, self.tokenizers, self.sampler = family, tokenizers, sampler
        self.dtype, self.trains_text, self.quantized = dtype, trains_text, quantized
        self._prompts: dict[str, Text] = {}
        self.latent_channels, self.downscale = family.latent_channels, family.downscale
        self.token_limit = tokenizers.limit
        self.caption_bytes = dtype.itemsize * sum(map(math.prod, family.embedding_shapes(tokenizers.length).values()))
        self.device = torch.device("cpu")
        self._loaded: dict[str, Any] = {}

    def _part(self, component: str) -> Any:
        if component not in self._loaded:
            if component in self.family.text_encoders:  # Class images are done, and T5 may not fit beside their maker.
                self._keep(set(self._loaded) - {self.family.denoiser})
            if component == self.family.denoiser:
                network = Network(self.family, False, None, self.dtype, self.quantized).freeze()
                fill(network, network.prepare(network.initial_weights(seed=0), self.device), self.device)
                self._loaded[component] = network.to(self.device).eval()
            else:
                # SDXL's VAE overflows in fp16. Each image is encoded once, so fp32 costs little for any VAE.
                dtype = torch.float32 if component == "vae" else frozen_dtype(self.family, component, self.dtype)
                self._loaded[component] = load_frozen(self.family, component, dtype, self.device)
        return self._loaded[component]

    def release(self, keep_vae: bool = False, keep_text_encoders: bool = False) -> None:
        self._keep(["vae"] * keep_vae + list(self.family.text_encoders) * keep_text_encoders)

    def _keep(self, kept: Collection[str]) -> None:
        if set(self._loaded) - set(kept):
            self._loaded = {name: part for name, part in self._loaded.items() if name in kept}
            gc.collect()
            gpu.empty_cache()

    def image_key(self) -> str:
        return _key(self.family.source.digest("vae"))

    def _text_digest(self) -> str:
        return self.family.source.digest(*self.family.text_encoders, *self.family.text_encoders.values())

    def text_key(self) -> str:
        return _key(
            self.family.pipelines[0], self._text_digest(), self.tokenizers.limit, self.family.t5_length, self.dtype
        )

    def generation_key(self) -> str:
        models = self.family.source.digest(self.family.denoiser, "vae", "scheduler")
        settings = self.family.prediction_type, self.sampler.steps, self.sampler.guidance_scale, self.tokenizers.limit
        return _key(models, self._text_digest(), settings, self.quantized)

    # Images and captions are encoded one at a time, so that a result never depends on its batch.

    @torch.no_grad()
    def moments(self, pixels: Tensor) -> Tensor:
        """uint8 (n, height, width, 3) to the VAE's means and log-variances, on the device."""
        images = (pixels.to(self.device).permute(0, 3, 1, 2) / 127.5 - 1).contiguous()
        return torch.cat([self._part("vae").encode(image[None]).latent_dist.parameters for image in images])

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
        """Kept on the host, so that the text encoders are needed once."""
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
        vae, images = self._part("vae"), []
        for latent in latents / self.family.latent_scale + self.family.latent_shift:
            try:
                pixels = vae.decode(latent[None]).sample[0]
            except torch.OutOfMemoryError:
                pixels = None
            if pixels is None:  # Beside a training state that fills the device, smaller tiles may still fit.
                vae.tile_sample_min_size, vae.tile_latent_min_size = TILE_CELLS * self.downscale, TILE_CELLS
                pixels = vae.tiled_decode(latent[None]).sample[0]
            levels = ((pixels.nan_to_num() + 1) * 127.5).round().clamp(0, 255).byte()
            images.append(Image.fromarray(levels.permute(1, 2, 0).cpu().numpy()))
        return images

    def generate(self, prompt: str, seeds: Sequence[int], size: tuple[int, int]) -> list[Image.Image]:
        rows, count, images = [self.embed_prompt(""), self.embed_prompt(prompt)], images_at_once(size), []
        both = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        self._keep(["vae", self.family.denoiser])
        for start in range(0, len(seeds), count):
            some = seeds[start : start + count]
            text = {name: value.repeat_interleave(len(some), dim=0) for name, value in both.items()}
            images += self.decode(self.sampler.sample(self._part(self.family.denoiser), text, some, size, self.device))
        return images
