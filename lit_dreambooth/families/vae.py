"""The part of a family that encodes images, and normalises and decodes latents."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from lit_dreambooth.errors import UserError
from lit_dreambooth.families.pretrained import Pretrained
from lit_dreambooth.storage.tensorfile import Lazy

# The VAEs published with SD 1.x and 2.x use the names on the right.
OLD_ATTENTION_NAMES = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
USUAL_CHANNELS = 4
USUAL_SCALE = 0.18215
LOG_VARIANCE_RANGE = (-30, 20)
"""diffusers clamps a log-variance to this range."""


class Vae(ABC):
    """It runs the class that the base's model_index.json names, which has `AutoencoderKL`'s methods by default.

    Latents have the shape (images, channels, height, width), and pixels lie between -1 and 1.

    Args:
        family: The family that this is a part of.
        samples: Training draws each latent from the VAE's distribution. With False, it takes the mean.
    """

    WEIGHTS_PER_SQUARED_WIDTH = 140
    DECODER_ACTIVATIONS = 6.0
    """At its peak on a GPU, the decoder holds so many tensors of the image's size and of its first level's width."""
    ENCODER_ACTIVATIONS = 6.0

    def __init__(self, family: Pretrained, samples: bool = True) -> None:
        self.family = family
        self.config = family.configs["vae"]
        self.samples = samples

    @abstractmethod
    def normalize(self, latents: Tensor) -> Tensor:
        """Turns the VAE's latents into the denoiser's."""

    @abstractmethod
    def denormalize(self, latents: Tensor) -> Tensor:
        """Turns the denoiser's latents into the VAE's."""

    def mode(self, moments: Tensor) -> Tensor:
        """Gives the denoiser's likeliest latents for what `encode` gave. A reference is always taken so."""
        return self.normalize(moments.chunk(2, dim=1)[0])

    def draw(self, moments: Tensor, noise: Tensor) -> Tensor:
        """Gives the denoiser's latents for what `encode` gave."""
        if not self.samples:
            return self.mode(moments)
        mean, log_variance = moments.chunk(2, dim=1)
        deviation = (0.5 * log_variance.clamp(*LOG_VARIANCE_RANGE)).exp()
        return self.normalize(mean + deviation * noise)

    def encode(self, model: Any, pixels: Tensor) -> Tensor:
        """Gives the means, and after them along the channels the log-variances."""
        return model.encode(pixels).latent_dist.parameters

    def decode(self, model: Any, latents: Tensor) -> Tensor:
        return model.decode(latents).sample

    def decode_in_tiles(self, model: Any, latents: Tensor, cells: int) -> Tensor:
        """Decodes with less memory, in tiles whose sides have so many latent cells."""
        model.tile_latent_min_size = cells
        model.tile_sample_min_size = cells * self.downscale
        return model.tiled_decode(latents).sample

    def renamed(self, stored: dict[str, Lazy]) -> dict[str, Lazy]:
        """Gives the stored tensors by the names that the model has for them."""
        weights = {}
        for name, lazy in stored.items():
            for new, old in OLD_ATTENTION_NAMES.items():
                name = name.replace(f".{old}.", f".{new}.")
            weights[name] = lazy
        return weights

    # ---- Sizes ----

    @property
    def channels(self) -> int:
        return int(self.config.get("latent_channels", USUAL_CHANNELS))

    @property
    def widths(self) -> Sequence[int]:
        """These are the channels of the encoder's levels, each of which has half the size of the one before."""
        return self.config["block_out_channels"]

    @property
    def downscale(self) -> int:
        """So many pixels lie along one side of a latent cell."""
        return int(2 ** (len(self.widths) - 1))

    @property
    def weight_count(self) -> int:
        """This is an estimate, which needs no model."""
        return self.WEIGHTS_PER_SQUARED_WIDTH * sum(width**2 for width in self.widths)

    def activation_count(self, size: tuple[int, int]) -> int:
        """Estimates how many values the decoder holds at its peak, for one image of that size."""
        return int(self.DECODER_ACTIVATIONS * self.widths[0] * size[0] * size[1])

    def encoder_activation_count(self, size: tuple[int, int]) -> int:
        """Estimates the same for the encoder, which never works in tiles."""
        return int(self.ENCODER_ACTIVATIONS * self.widths[0] * size[0] * size[1])


class ScaledVae(Vae):
    """Its config has one `shift_factor` and one `scaling_factor` for all channels."""

    def __init__(self, family: Pretrained, samples: bool = True) -> None:
        super().__init__(family, samples)
        if self.config.get("latents_mean"):
            raise family.other_noise_levels()
        self.scale = float(self.config.get("scaling_factor", USUAL_SCALE))
        self.shift = float(self.config.get("shift_factor") or 0.0)

    def normalize(self, latents: Tensor) -> Tensor:
        return (latents - self.shift) * self.scale

    def denormalize(self, latents: Tensor) -> Tensor:
        return latents / self.scale + self.shift


class StandardizedVae(Vae):
    """Its config has a mean and a deviation for each channel, as `latents_mean` and `latents_std`."""

    def __init__(self, family: Pretrained, samples: bool = True) -> None:
        super().__init__(family, samples)
        self._statistics: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def read_statistics(self) -> tuple[Tensor, Tensor]:
        """Gives the means and the deviations, on the host."""
        mean, deviation = (self._from_config(key) for key in ("latents_mean", "latents_std"))
        return mean, deviation

    def _from_config(self, key: str) -> Tensor:
        values = self.config.get(key) or []
        if len(values) != self.channels:
            raise self._misfit(f"{len(values)} values in {key} for {self.channels} channels")
        return torch.tensor(values, dtype=torch.float32, device="cpu")

    def _misfit(self, problem: str) -> UserError:
        return UserError(
            f"{self.family.source.origin('vae')}: its VAE has {problem}, so its latents cannot be normalised. "
            f"Use a VAE of {self.family.name}."
        )

    def _statistics_on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """They are kept, since a copy from the host would make each step wait for the device."""
        if device not in self._statistics:
            mean, deviation = (values.view(-1, 1, 1).to(device) for values in self.read_statistics())
            self._statistics[device] = (mean, deviation)
        return self._statistics[device]

    def normalize(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics_on(latents.device)
        return (latents - mean) / deviation

    def denormalize(self, latents: Tensor) -> Tensor:
        mean, deviation = self._statistics_on(latents.device)
        return latents * deviation + mean


class BatchNormVae(StandardizedVae):
    """Its buffers have a mean and a variance for each channel of a patch of latent cells, as FLUX.2's have."""

    def read_statistics(self) -> tuple[Tensor, Tensor]:
        """Only these two tensors are read, so a run with cached latents never loads the VAE."""
        stored = self.family.source.weights("vae")
        if not {"bn.running_mean", "bn.running_var"} <= stored.keys():
            raise self._misfit("no batch norm")
        variance = stored["bn.running_var"].load().float()
        return stored["bn.running_mean"].load().float(), (variance + self.config["batch_norm_eps"]).sqrt()

    def normalize(self, latents: Tensor) -> Tensor:
        patch = self.family.patch
        return pixel_shuffle(super().normalize(pixel_unshuffle(latents, patch)), patch)

    def denormalize(self, latents: Tensor) -> Tensor:
        patch = self.family.patch
        return pixel_shuffle(super().denormalize(pixel_unshuffle(latents, patch)), patch)


class VideoVae(StandardizedVae):
    """It is a video model's VAE, as Qwen-Image's is. An image passes through it as a video of one frame."""

    WEIGHTS_PER_SQUARED_WIDTH = 415
    DECODER_ACTIVATIONS = 18.2
    """It pads the frame in time, and keeps it for the next."""
    ENCODER_ACTIVATIONS = 10.3
    FRAME_AXIS = 2
    TILE_STRIDE = 0.75
    """Tiles lie this share of their side apart, as in diffusers."""

    @property
    def channels(self) -> int:
        return int(self.config["z_dim"])

    @property
    def widths(self) -> Sequence[int]:
        return [self.config["base_dim"] * factor for factor in self.config["dim_mult"]]

    def activation_count(self, size: tuple[int, int]) -> int:
        width = self.config.get("decoder_base_dim") or self.widths[0]
        return int(self.DECODER_ACTIVATIONS * width * size[0] * size[1])

    def encode(self, model: Any, pixels: Tensor) -> Tensor:
        return super().encode(model, pixels.unsqueeze(self.FRAME_AXIS)).squeeze(self.FRAME_AXIS)

    def decode(self, model: Any, latents: Tensor) -> Tensor:
        return super().decode(model, latents.unsqueeze(self.FRAME_AXIS)).squeeze(self.FRAME_AXIS)

    def decode_in_tiles(self, model: Any, latents: Tensor, cells: int) -> Tensor:
        side = cells * self.downscale
        stride = int(self.TILE_STRIDE * cells) * self.downscale
        model.enable_tiling(side, side, stride, stride)
        try:
            return self.decode(model, latents)
        finally:
            model.disable_tiling()  # Or later images would be encoded in tiles too.


class RgbaVideoVae(VideoVae):
    """It also has an alpha channel, as Qwen-Image 2.1's has. Images go in opaque, and come out over white."""

    WEIGHTS_PER_SQUARED_WIDTH = 256
    DECODER_ACTIVATIONS = 22.3

    def encode(self, model: Any, pixels: Tensor) -> Tensor:
        return super().encode(model, torch.cat([pixels, torch.ones_like(pixels[:, :1])], dim=1))

    def decode(self, model: Any, latents: Tensor) -> Tensor:
        colours, alpha = super().decode(model, latents).split(3, dim=1)
        return torch.ones_like(colours).lerp(colours, (alpha + 1) / 2)
