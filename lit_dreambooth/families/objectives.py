"""What the denoiser is given, and what it is asked to predict."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

PREDICTION_TYPES = ("epsilon", "v_prediction")


class Exercise(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    weight: Tensor
    """Of each image's error."""


class Diffusion:
    """Variance-preserving diffusion, with the min-SNR weights of Hang et al. (arXiv 2303.09556) on request."""

    def __init__(self, scheduler_config: dict[str, Any], min_snr_gamma: float | None, device: torch.device) -> None:
        from diffusers import DDPMScheduler

        self.predicts_velocity = scheduler_config["prediction_type"] == "v_prediction"
        self.signal = DDPMScheduler.from_config(scheduler_config).alphas_cumprod.to(device)
        self.weights = torch.ones_like(self.signal)
        if min_snr_gamma is not None:
            snr = self.signal / (1 - self.signal)
            capped = snr.clamp(max=min_snr_gamma)
            self.weights = capped / (snr + 1) if self.predicts_velocity else torch.where(snr > 0, capped / snr, 1.0)

    def exercise(self, latents: Tensor, noise: Tensor, time_draw: Tensor) -> Exercise:
        timesteps = (time_draw * len(self.signal)).long().clamp(max=len(self.signal) - 1)
        signal = self.signal[timesteps].view(-1, 1, 1, 1)
        alpha, sigma = signal.sqrt(), (1 - signal).sqrt()
        target = alpha * noise - sigma * latents if self.predicts_velocity else noise
        return Exercise(alpha * latents + sigma * noise, timesteps, target, self.weights[timesteps])
