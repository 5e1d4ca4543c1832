"""Sampling with classifier-free guidance. diffusers' pipelines cannot call a sharded network."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lit_dreambooth.errors import RunError
from lit_dreambooth.families.contract import Family, Text

PIXELS_AT_ONCE = 4 * 512 * 512


def images_at_once(size: tuple[int, int]) -> int:
    return min(max(PIXELS_AT_ONCE // (size[0] * size[1]), 1), 16)


@dataclass(frozen=True)
class Sampler:
    family: Family
    steps: int
    guidance_scale: float

    @torch.no_grad()
    def sample(
        self,
        network: Callable[..., Tensor],
        text: Text,
        seeds: Sequence[int],
        size: tuple[int, int],
        device: torch.device,
        blank: bool = True,
    ) -> Tensor:
        """Latents for each seed. `text` holds each one's negative prompt, which may be `blank`, then its prompt."""
        family, count, (width, height) = self.family, len(seeds), size
        scheduler = family.scheduler()
        scheduler.set_timesteps(self.steps, device=device)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        extra = {"generator": generators} if "generator" in inspect.signature(scheduler.step).parameters else {}
        shape = (1, family.latent_channels, height // family.downscale, width // family.downscale)
        latents = torch.cat([torch.randn(shape, generator=generator) for generator in generators]).to(device)
        latents = latents * scheduler.init_noise_sigma

        text = {name: value.to(device) for name, value in text.items()}
        geometry = torch.tensor([height, width, 0.0, 0.0, height, width], device=device).expand(2 * count, -1)
        heard = torch.arange(2 * count, device=device) >= count if blank and family.blank_is_zeros else None
        for timestep in scheduler.timesteps:
            noisy = scheduler.scale_model_input(latents.repeat(2, 1, 1, 1), timestep)
            unprompted, prompted = network(noisy, timestep.expand(2 * count), text, geometry, heard).chunk(2)
            guided = unprompted + self.guidance_scale * (prompted - unprompted)
            latents = scheduler.step(guided, timestep, latents, **extra).prev_sample
        if not latents.isfinite().all():
            raise RunError(
                "Sampling gave NaN. If the model is untrained, it overflows: set trainer.precision to bf16-mixed or "
                "32-true. Otherwise lower model.learning_rate."
            )
        return latents
