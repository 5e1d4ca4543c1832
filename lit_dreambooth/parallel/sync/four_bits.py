"""Numbers in about four bits each: a block of them shares one scale, and each is a whole number from -7 to 7."""

import torch
from torch import Tensor

from lit_dreambooth.parallel.sync.four_bit_layout import BLOCK

_LARGEST = 7
_LEVELS = 16


def pack(values: Tensor) -> Tensor:
    """Gives a row of bytes for each block of the values."""
    blocks = values.view(-1, BLOCK)
    scales = (blocks.abs().amax(dim=1, keepdim=True) / _LARGEST).bfloat16()
    levels = (blocks / scales.float().clamp(min=torch.finfo(torch.float32).tiny)).round_()
    high, low = levels.clamp_(-_LARGEST, _LARGEST).add_(_LARGEST).chunk(2, dim=1)
    return torch.cat([low.add(high, alpha=_LEVELS).to(torch.uint8), scales.view(torch.uint8)], dim=1)


def unpack(rows: Tensor) -> Tensor:
    pairs = rows[:, : BLOCK // 2].float()
    scales = rows[:, BLOCK // 2 :].flatten().clone().view(torch.bfloat16).float()
    high = (pairs / _LEVELS).floor_()
    levels = torch.cat([high, pairs.sub_(high, alpha=_LEVELS)], dim=1)
    return levels.sub_(_LARGEST).mul_(scales[:, None]).flatten()
