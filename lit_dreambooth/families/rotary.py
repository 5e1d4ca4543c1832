"""Rotary positions, in a form that the compiler fuses with the norm before it."""

from collections.abc import Sequence

import torch
from torch import Tensor


def rotations(positions: Tensor, axis_widths: Sequence[int], theta: float) -> Tensor:
    """Turns positions of the shape (..., axes) into (..., head width): each pair of channels' cosine and sine."""
    angles = []
    for axis, width in enumerate(axis_widths):
        frequencies = theta ** (torch.arange(0, width, 2, device=positions.device) / -width)
        angles.append(positions[..., axis, None] * frequencies)
    joined = torch.cat(angles, dim=-1)
    return torch.view_as_real(torch.polar(torch.ones_like(joined), joined)).flatten(-2)


def rotate(heads: Tensor, table: Tensor) -> Tensor:
    """Takes (images, tokens, heads, width). A complex product is one eager kernel, but the compiler has none for it."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    turns = table.unflatten(-1, (-1, 2)).unsqueeze(-3)
    if torch.compiler.is_compiling():
        signs = torch.arange(-1, 2, 2, device=heads.device)
        turned = pairs * turns[..., :1] + pairs.flip(-1) * (turns[..., 1:] * signs)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turns))
    return turned.flatten(-2).to(heads.dtype)
