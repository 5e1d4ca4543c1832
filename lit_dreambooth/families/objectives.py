"""What the denoiser is given, and what it is asked to predict."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOW_TIMESTEPS = 1000
"""Under flow matching, pure noise has this timestep."""


class TimestepSettings(NamedTuple):
    """How timesteps are drawn and weighed. The module's arguments of the same names say what each means."""

    min_snr_gamma: float | None = None
    timestep_sampling: str = "logit_normal"
    logit_mean: float = 0.0
    logit_std: float = 1.0
    timestep_shift: float | None = None
    flow_target: str = "velocity"


class NoisyLatents(NamedTuple):
    noisy: Tensor
    timesteps: Tensor
    target: Tensor
    weight: Tensor
    """Each image's error is multiplied by this."""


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

    def progress(self, timesteps: Tensor) -> Tensor:
        """Says how far those timesteps are on the way to noise, from 0 to 1."""
        return timesteps / len(self.signal)

    def signal_share(self, timesteps: Tensor) -> Tensor:
        """Gives the image's amplitude, over the sum of the image's and the noise's."""
        signal = self.signal[timesteps]
        return signal.sqrt() / (signal.sqrt() + (1 - signal).sqrt())

    def add_noise(self, latents: Tensor, noise: Tensor, time_draw: Tensor) -> NoisyLatents:
        timesteps = (time_draw * len(self.signal)).long().clamp(max=len(self.signal) - 1)
        signal = self.signal[timesteps].view(-1, 1, 1, 1)
        alpha = signal.sqrt()
        sigma = (1 - signal).sqrt()
        target = alpha * noise - sigma * latents if self.predicts_velocity else noise
        return NoisyLatents(alpha * latents + sigma * noise, timesteps, target, self.weights[timesteps])


class FlowMatching:
    """Rectified flow, as in Esser et al. (arXiv 2403.03206): a straight line from the image at 0 to noise at 1."""

    def __init__(self, settings: TimestepSettings, usual_shift: Callable[[int], float]) -> None:
        self.settings = settings
        self.usual_shift = usual_shift

    def share_below_half_noise(self, cells: int) -> float:
        """Gives the share of steps in which the image outweighs the noise. Detail is learned in these."""
        settings = self.settings
        shift = settings.timestep_shift or self.usual_shift(cells)
        if settings.timestep_sampling == "uniform":
            return 1 / (1 + shift)
        return NormalDist(settings.logit_mean, settings.logit_std).cdf(-math.log(shift))

    def progress(self, timesteps: Tensor) -> Tensor:
        return timesteps / FLOW_TIMESTEPS

    def signal_share(self, timesteps: Tensor) -> Tensor:
        return 1 - self.progress(timesteps)

    def _time(self, time_draw: Tensor, cells: int) -> Tensor:
        settings = self.settings
        time = time_draw
        if settings.timestep_sampling == "logit_normal":
            time = torch.sigmoid(settings.logit_mean + settings.logit_std * torch.special.ndtri(time_draw))
        shift = settings.timestep_shift or self.usual_shift(cells)
        return shift * time / (1 + (shift - 1) * time)

    def timesteps(self, time_draw: Tensor, cells: int) -> Tensor:
        return FLOW_TIMESTEPS * self._time(time_draw, cells)

    def add_noise(self, latents: Tensor, noise: Tensor, time_draw: Tensor) -> NoisyLatents:
        time = self._time(time_draw, latents[0, 0].numel())
        # The error of the image that a velocity points to is the velocity's own, times the time.
        weight = time.square() if self.settings.flow_target == "image" else torch.ones_like(time)
        noisy = latents.lerp(noise, time.view(-1, 1, 1, 1))
        return NoisyLatents(noisy, FLOW_TIMESTEPS * time, noise - latents, weight)
