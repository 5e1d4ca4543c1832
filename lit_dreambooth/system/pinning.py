"""Pinned RAM, which a GPU copies to and from in the background. Where the host refuses it, plain RAM serves.

WSL pins only a part of the RAM. A copy from plain RAM gives the same values, and makes the host wait for it.
"""

import logging
import math
import platform

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_refused_bytes = math.inf


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Gives a tensor in RAM, pinned if the host allows it. A size that it has refused is not asked for again."""
    global _refused_bytes
    like = torch.empty(0, dtype=dtype, device="cpu")
    size = math.prod(shape) * dtype.itemsize
    if size < _refused_bytes:
        try:
            return like.new_empty(shape, pin_memory=True)
        except RuntimeError:
            if _refused_bytes == math.inf:
                log.warning(
                    "This machine pins no more RAM, as happens under WSL. Copies to the GPU go on, more slowly."
                )
            _refused_bytes = size
    return like.new_empty(shape)


def copy_of(tensor: Tensor, non_blocking: bool = False) -> Tensor:
    """Gives a contiguous copy in such RAM."""
    return empty(tensor.shape, tensor.dtype).copy_(tensor.detach(), non_blocking)


def is_unlimited() -> bool:
    """For libraries that pin a whole model, and cannot go on after a refusal."""
    return "microsoft" not in platform.release().lower()
