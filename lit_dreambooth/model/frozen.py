"""The base's frozen parts. They are no children of the module, which would broadcast, shard and save them."""

import gc
import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from lit_dreambooth.data.cache.padding import MASK, join_texts
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.text import Text
from lit_dreambooth.families.tokens import Tokenizers
from lit_dreambooth.families.vision import TOWER, VisionLanguageEncoding
from lit_dreambooth.model.layered import load_layered
from lit_dreambooth.model.network import Network, autocast
from lit_dreambooth.model.transforms.quantized import format_of
from lit_dreambooth.quality.edits import Edit
from lit_dreambooth.quality.sampling import PIXELS_AT_ONCE, Sampler, images_at_once
from lit_dreambooth.system import gpu
from lit_dreambooth.weights.components import fill, load_frozen

TILE_CELLS = 32
"""A tile of the decoder has so many latent cells along each side."""
VAE_MEMORY_SHARE = 1 / 13
"""A batch of the VAE may take this much of a GPU, since it may run beside the training state."""
LARGEST_VAE_BATCH = 16
SAMPLING_MEMORY = 20 * 10**9
"""The maker of class images has a GPU to itself, and takes `PIXELS_AT_ONCE` for each so many bytes of it."""
WHITE = 255
MID_GREY = WHITE / 2


def _key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def vae_batch_size(image_bytes: int, gpu_bytes: int) -> int:
    return min(max(int(VAE_MEMORY_SHARE * gpu_bytes / image_bytes), 1), LARGEST_VAE_BATCH)


def class_image_shares(gpu_bytes: int) -> int:
    return max(gpu_bytes // SAMPLING_MEMORY, 1)


def _in_batches(
    inputs: Tensor, size: int, run: Callable[[Tensor], Tensor], run_one: Callable[[Tensor], Tensor]
) -> Tensor:
    """A batch that runs out of memory is done again, one input at a time."""

    def run_batch(batch: Tensor) -> Tensor:
        if len(batch) > 1:
            with suppress(torch.OutOfMemoryError):
                return run(batch)
        return torch.cat([run_one(one) for one in batch.split(1)])

    return torch.cat([run_batch(batch) for batch in inputs.split(size)])


class FrozenBase:
    """Each part loads on first use, and `release` frees it. This is the data layer's `Base`."""

    def __init__(
        self,
        family: Family,
        tokenizers: Tokenizers,
        sampler: Sampler,
        dtype: torch.dtype,
        trains_text: bool,
        quantized: bool | str,
        offloaded: int = 0,
    ) -> None:
        self.family = family
        self.tokenizers = tokenizers
        self.sampler = sampler
        self.dtype = dtype
        self.trains_text = trains_text
        self.quantized = quantized
        self.offloaded = offloaded
        self.modulates_ahead = False
        self.decodes_in_tiles = False
        """The plan has no room for a whole image, so that is not even tried."""
        self.latent_channels = family.latent_channels
        self.downscale = family.downscale
        self.token_limit = tokenizers.limit
        self.has_large_encoder = family.text.is_large
        self.sees_references = family.text.sees_references
        self._embedding_dtype = family.text.embedding_dtype(dtype)
        self._prompts: dict[tuple[str, str], Text] = {}
        self._references: dict[str, list[Tensor]] = {}
        self.device = torch.device("cpu")
        self._loaded: dict[str, Any] = {}

    def _bytes_of(self, shapes: Mapping[str, Sequence[int]]) -> int:
        return self._embedding_dtype.itemsize * sum(map(math.prod, shapes.values()))

    def embedding_bytes(self, caption: str) -> int:
        return self._bytes_of(self.family.embedding_shapes(self.tokenizers.length_of(caption)))

    def instruction_bytes(self, caption: str, sizes: Sequence[tuple[int, int]]) -> int:
        return self._bytes_of(self.family.instruction_shapes(self.tokenizers.length_of(caption), sizes))

    @property
    def _vision(self) -> VisionLanguageEncoding:
        assert isinstance(self.family.text, VisionLanguageEncoding)
        return self.family.text

    def _part(self, component: str) -> Any:
        if component not in self._loaded:
            if component in self.family.text_encoders:  # It may not fit beside the maker of the class images.
                self._keep(set(self._loaded) - {self.family.denoiser})
            self._loaded[component] = self._load(component)
        return self._loaded[component]

    def _load(self, component: str) -> nn.Module:
        if component == TOWER:
            return self._vision.load_tower(self.family.frozen_dtype(self._vision.encoder, self.dtype), self.device)
        if component != self.family.denoiser:
            is_layered = self.offloaded and component in self.family.text_encoders
            load = load_layered if is_layered else load_frozen
            return load(self.family, component, self.family.frozen_dtype(component, self.dtype), self.device)
        network = Network(self.family, False, None, self.dtype, self.quantized, self.offloaded).freeze()
        network.modulates_ahead = self.modulates_ahead
        weights = network.prepare(network.initial_weights(seed=0), self.device)
        fill(network, weights, self.device)
        return network.to(self.device).eval()

    def release(self, keep_vae: bool = False, keep_text_encoders: bool = False) -> None:
        kept = ["vae"] if keep_vae else []
        if keep_text_encoders:
            kept += [*self.family.text_encoders, TOWER]
        self._keep(kept)

    def _keep(self, kept: Collection[str]) -> None:
        if set(self._loaded) - set(kept):
            self._loaded = {name: part for name, part in self._loaded.items() if name in kept}
            gc.collect()
        gpu.empty_cache()  # The next stage takes blocks of other sizes.

    # These keys name the cache's entries. Class images are among them, and their names enter a run's fingerprint.

    def image_key(self) -> str:
        return _key(self.family.source.digest("vae"))

    def _text_digest(self) -> str:
        family = self.family
        files = family.source.digest(*family.text_encoders, *family.text_encoders.values())
        return _key(files, family.skipped_layers) if family.skipped_layers else files

    def text_key(self) -> str:
        family = self.family
        return _key(family.pipelines[0], self._text_digest(), self.tokenizers.limit, family.text.cache_key, self.dtype)

    def generation_key(self) -> str:
        models = self.family.source.digest(self.family.denoiser, "vae", "scheduler")
        settings = self.family.prediction_type, self.sampler.steps, self.sampler.guidance_scale, self.tokenizers.limit
        quantized = format_of(self.quantized)
        # Stored runs have True for int8.
        return _key(models, self._text_digest(), settings, quantized == "int8" or quantized or False)

    def vae_batch_size(self, size: tuple[int, int]) -> int:
        """A batch changes the rounding, so only a GPU takes one. There it saves launches and waits."""
        if not gpu.is_gpu(self.device):
            return 1
        return vae_batch_size(
            torch.float32.itemsize * self.family.vae.activation_count(size), gpu.total_memory(self.device)
        )

    @torch.no_grad()
    def moments(self, pixels: Tensor) -> Tensor:
        """Turns uint8 (n, height, width, 3) into the VAE's means and log-variances, on the device."""
        images = (pixels.to(self.device).permute(0, 3, 1, 2) / MID_GREY - 1).contiguous()
        height, width = images.shape[2:]
        encode = partial(self.family.vae.encode, self._part("vae"))
        return _in_batches(images, self.vae_batch_size((width, height)), encode, encode)

    @torch.no_grad()
    def embed(self, tokens: Text) -> Text:
        """Takes one caption at a time, so that a result never depends on its batch."""
        encoders = {name: self._part(name) for name in self.family.text_encoders}
        rows = []
        with autocast(self.device, self.dtype):
            for row in range(len(next(iter(tokens.values())))):
                one = {name: ids[row : row + 1].to(self.device) for name, ids in tokens.items()}
                rows.append(self.family.embed(encoders, one))
        joined = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
        return {name: value if name == MASK else value.to(self._embedding_dtype) for name, value in joined.items()}

    def embed_prompt(self, prompt: str, edit: Edit | None = None) -> Text:
        """The result is kept on the host, so that the text encoders are needed once."""
        seen = edit if edit and edit.references and self.sees_references else None
        key = (prompt, seen.digest if seen else "")
        if key not in self._prompts:
            text = self.encode_instruction(prompt, seen.references) if seen else self.encode_caption(prompt)
            self._prompts[key] = {name: value[None] for name, value in text.items()}
        return self._prompts[key]

    def embed_together(self, prompts: Sequence[str], edits: Sequence[Edit | None] = ()) -> Text:
        """Gives them as one batch. Each prompt may be the instruction for an edit."""
        texts = [self.embed_prompt(prompt, edit) for prompt, edit in zip_longest(prompts, edits)]
        return join_texts([{name: value[0] for name, value in text.items()} for text in texts])

    def reference_latents(self, edit: Edit) -> list[Tensor]:
        """Gives each as a batch of one. They are kept on the host, so that the VAE's encoder is needed once."""
        if edit.digest not in self._references:
            moments = [self.encode_images(torch.from_numpy(pixels)[None]) for pixels in edit.references]
            self._references[edit.digest] = list(map(self.family.vae.mode, moments))
        return self._references[edit.digest]

    def encode_images(self, pixels: Tensor) -> Tensor:
        if self.family.denoiser in self._loaded:  # The class images are made, and the encoder needs their maker's room.
            self._keep(["vae"])
        gpu.make_room_for("encoding", (pixels.numel(),))
        return self.moments(pixels).cpu()

    def encode_caption(self, caption: str) -> Text:
        return {name: value[0].cpu() for name, value in self.embed(self.tokenize([caption])).items()}

    @torch.no_grad()
    def encode_instruction(self, caption: str, references: Sequence[np.ndarray]) -> Text:
        vision = self._vision
        encoders = {name: self._part(name) for name in (vision.encoder, TOWER)}
        with self.tokenizers.borrowed(vision.encoder) as tokenizer:
            states, is_picture = vision.look(encoders, tokenizer, caption, references, self.tokenizers.length)
        return self.family.embed_instruction(states.to("cpu", self._embedding_dtype), is_picture)

    def tokenize(self, captions: Sequence[str]) -> Text:
        return self.tokenizers(captions)

    def count_tokens(self, caption: str) -> int:
        return self.tokenizers.count(caption)

    @torch.no_grad()
    def decode(self, latents: Tensor) -> list[Image.Image]:
        vae = self.family.vae
        height, width = (cells * self.downscale for cells in latents.shape[2:])
        size = 1 if self.decodes_in_tiles else self.vae_batch_size((width, height))
        pixels = _in_batches(vae.denormalize(latents), size, self._decode_whole, self._decode_one)
        gpu.empty_cache()
        levels = ((pixels.nan_to_num() + 1) * MID_GREY).round().clamp(0, WHITE).byte()
        return [Image.fromarray(image) for image in levels.permute(0, 2, 3, 1).cpu().numpy()]

    def _decode_whole(self, latents: Tensor) -> Tensor:
        """Each level outgrows the blocks that the one before left in torch's cache, which would double the peak."""
        model = self._part("vae")
        with ExitStack() as hooks:
            for part in model.modules():
                if any(kind in type(part).__name__ for kind in ("Resnet", "Residual", "sample")):
                    hooks.enter_context(part.register_forward_pre_hook(lambda *_: gpu.empty_cache()))
            return self.family.vae.decode(model, latents)

    def _decode_one(self, latent: Tensor) -> Tensor:
        gpu.empty_cache()
        if not self.decodes_in_tiles:
            with suppress(torch.OutOfMemoryError):
                return self._decode_whole(latent)
        # Beside a training state that fills the device, smaller tiles may still fit.
        return self.family.vae.decode_in_tiles(self._part("vae"), latent, TILE_CELLS)

    def generate(self, prompt: str, seeds: Sequence[int], size: tuple[int, int]) -> list[Image.Image]:
        both = self.embed_together(["", prompt])
        self._keep(["vae", self.family.denoiser])
        shares = class_image_shares(gpu.total_memory(self.device)) if gpu.is_gpu(self.device) else 1
        count = images_at_once(size, shares * PIXELS_AT_ONCE)
        images = []
        for start in range(0, len(seeds), count):
            some = seeds[start : start + count]
            text = {name: value.repeat_interleave(len(some), dim=0) for name, value in both.items()}
            latents = self.sampler.sample(self._part(self.family.denoiser), text, some, size, self.device)
            images += self.decode(latents)
        return images
