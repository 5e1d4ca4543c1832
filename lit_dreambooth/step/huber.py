"""The pseudo-Huber loss with a scheduled threshold (Khrapov et al., arXiv 2403.16728), scaled as kohya scales it."""

import torch
from torch import Tensor

from lit_dreambooth.families.objectives import Diffusion, FlowMatching
from lit_dreambooth.settings.model import ModelKeys


def _thresholds(keys: ModelKeys, objective: Diffusion | FlowMatching, timesteps: Tensor) -> Tensor:
    if keys.huber_schedule == "snr":
        return (1 - keys.huber_c) * objective.signal_share(timesteps).square() + keys.huber_c
    if keys.huber_schedule == "exponential":
        return torch.pow(keys.huber_c, objective.progress(timesteps))
    return torch.full_like(timesteps, keys.huber_c, dtype=torch.float32)


def soften(squares: Tensor, keys: ModelKeys, objective: Diffusion | FlowMatching, timesteps: Tensor) -> Tensor:
    """Turns squared errors into those of `model.loss`."""
    if keys.loss_kind == "mse":
        return squares
    threshold = _thresholds(keys, objective, timesteps).view(-1, 1, 1, 1)
    # This is 2 (sqrt(squares + c^2) - c), in a form that loses no digits for small errors.
    smooth_l1 = 2 * squares / ((squares + threshold.square()).sqrt() + threshold)
    return smooth_l1 * threshold if keys.loss_kind == "huber" else smooth_l1
