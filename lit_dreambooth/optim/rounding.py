"""Stochastic rounding to bf16. An update that is too small for bf16 is then kept on average, and not lost."""

import numpy as np
import torch
from torch import Tensor

DROPPED = 1 << 16
"""bf16 is fp32 without its last 16 bits, which can hold so many values."""
TABLE_SIZE = 100_003
"""It is a prime, so that no two rows of a matrix meet the same numbers in the same columns."""
STREAM = 2**31 + 1
"""Keeps these random numbers apart from all others of the seed."""


class StochasticRounding:
    """Its numbers follow from the seed and the step alone, on any device, so ranks agree and a resume is exact.

    One table of random numbers is shifted by a new random amount each time. For each weight that gives a uniform number
    which is independent of its earlier ones, and the device has none to draw.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._seed = seed
        table = np.random.default_rng([seed, STREAM]).integers(DROPPED, size=TABLE_SIZE, dtype=np.int32)
        self._table = torch.from_numpy(table).to(device)
        self._dropped_bits = torch.tensor(DROPPED - 1, dtype=torch.int32).to(device)
        self._kept_bits = torch.tensor(-DROPPED, dtype=torch.int32).to(device)

    def round_(self, values: Tensor, step: int, piece: int) -> None:
        """Leaves fp32 values that bf16 holds exactly. Their count must be a multiple of `TABLE_SIZE`."""
        shift = int(np.random.default_rng([self._seed, STREAM, step + 1, piece]).integers(DROPPED))
        noise = (self._table + shift).bitwise_and_(self._dropped_bits)
        values.view(torch.int32).view(-1, TABLE_SIZE).add_(noise).bitwise_and_(self._kept_bits)


def rounded(weight: Tensor, seed: int, number: int) -> Tensor:
    """Rounds a weight on the host before the first step. `number` tells it from the others."""
    values = torch.nn.functional.pad(weight.float().flatten(), (0, -weight.numel() % TABLE_SIZE)).clone()
    StochasticRounding(seed, values.device).round_(values, -1, number)
    return values[: weight.numel()].view(weight.shape).to(weight.dtype)
