"""torch's own random numbers, which must be the same after a resume."""

import numpy as np
import torch

OPTIMIZER_STREAM = 2**31
"""Keeps the optimizer's random numbers apart from the passes', which are keyed by the rank."""


def seed_torch(seed: int, step: int, stream: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence((seed, step, stream)).generate_state(1)[0]))
