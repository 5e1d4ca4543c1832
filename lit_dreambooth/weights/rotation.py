"""The Hadamard rotation that spreads a channel's outliers over its group, as in ConvRot (arXiv 2512.03673)."""

from functools import cache, reduce

import torch
from torch import Tensor

LARGEST_GROUP = 256
_OF_FOUR = ((1, 1, 1, -1), (1, 1, -1, 1), (1, -1, 1, 1), (-1, 1, 1, 1))
"""Its rows all have one sum, so channels that are alike do not pile up in one."""


def is_group(size: int) -> bool:
    return size in (4**power for power in range(1, 7))


def group_for(channels: int) -> int:
    """Gives the largest group that divides so many channels."""
    return next(size for size in (LARGEST_GROUP, 64, 16, 4, 1) if not channels % size)


@cache
def hadamard(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The size is a power of 4. The matrix is its own transpose and its own inverse, and exact in 16 bits."""
    with torch.inference_mode(False), torch.device("cpu"):
        factors = [torch.tensor(_OF_FOUR) / 2] * (size.bit_length() // 2)
        return reduce(torch.kron, factors, torch.ones(1, 1)).to(device, dtype)


def rotated(rows: Tensor, matrix: Tensor) -> Tensor:
    """Rotates each group of the last axis."""
    return (rows.reshape(-1, len(matrix)) @ matrix).view(rows.shape)
