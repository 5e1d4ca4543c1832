"""Parts for the families that run diffusers' blocks themselves.

Some of diffusers' transformers read captions' lengths on the host, or give a caption another result beside a longer
one. A family that calls their blocks in its own `predict` keeps each caption's length on the device.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm

from lit_dreambooth.families.text import MASK, Text


def run_block(denoiser: Any, block: nn.Module, *inputs: Any) -> Any:
    """Calls a block as diffusers' own forward pass does, with gradient checkpointing if that is on."""
    if torch.is_grad_enabled() and denoiser.gradient_checkpointing:
        return denoiser._gradient_checkpointing_func(block, *inputs)
    return block(*inputs)


def rotations(positions: Tensor, axis_widths: Sequence[int], theta: float) -> Tensor:
    """Turns positions of the shape (..., axes) into complex rotary factors of the shape (..., head width / 2)."""
    angles = []
    for axis, width in enumerate(axis_widths):
        frequencies = theta ** (torch.arange(0, width, 2, device=positions.device) / -width)
        angles.append(positions[..., axis, None] * frequencies)
    joined = torch.cat(angles, dim=-1)
    return torch.polar(torch.ones_like(joined), joined)


def text_lengths(text: Text) -> Tensor:
    """Gives each caption's number of tokens, as (captions, 1), or as (1, 1) if they are equal."""
    states = text["states"]
    if MASK in text:
        return text[MASK].sum(dim=1, keepdim=True)
    return torch.full((1, 1), states.shape[1], device=states.device)


def key_mask(text: Text, before: int = 0, after: int = 0) -> Tensor | None:
    """Gives attention's mask for the text with so many image tokens around it, or None if nothing is masked."""
    return pad(text[MASK], (before, after), value=True)[:, None, None] if MASK in text else None


class Fp32Norm(nn.Module):
    """An RMS norm that computes in fp32 whatever type its weight has. diffusers keeps such weights in fp32.

    Args:
        norm: Its weight and its epsilon are taken over.
        offset: This is added to the weight.
    """

    def __init__(self, norm: Any, offset: float = 0.0) -> None:
        super().__init__()
        self.weight = norm.weight
        self.eps = norm.eps
        self.offset = offset

    def forward(self, states: Tensor) -> Tensor:
        gain = self.weight.float() + self.offset
        return rms_norm(states.float(), gain.shape, gain, self.eps).to(states.dtype)
