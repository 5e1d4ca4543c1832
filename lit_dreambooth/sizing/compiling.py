"""Which of the denoiser's blocks repay compiling them within a run.

The choice follows from shapes and the run's whole length, and from no clock, so that a resume makes it again.
"""

from typing import NamedTuple

from torch import nn

from lit_dreambooth.sizing.planner import Sizing


class Prices(NamedTuple):
    seconds_to_compile: float
    """Equal blocks take this long together, with an empty cache."""
    seconds_saved_per_gb: float
    """Fused kernels save this much in a pass, for each GB that the eager blocks keep for the backward pass."""


PRICES = {"cpu": Prices(13, 0.0), "cuda": Prices(20, 0.002)}
"""docs/performance.md has their origin. A CPU's step is measured to gain nothing. The GPU's are estimates."""
FEWEST_STEPS = 100
SMALLEST_BLOCK_BYTES = 10**6
"""A block that keeps less is all overhead, of which the prices say nothing."""
MARGIN = 2
"""Blocks must be expected to save so many times what they cost."""


def _kind_of(block: nn.Module) -> str:
    """Blocks of one kind share their compiled code."""
    weights = [(name, weight.shape, weight.requires_grad) for name, weight in block.named_parameters()]
    return repr((type(block), weights))


def blocks_that_repay(sizing: Sizing, denoiser: nn.Module, steps: int) -> list[nn.Module]:
    if steps < FEWEST_STEPS:
        return []
    footprint = sizing.footprint()
    prices = PRICES[footprint.device_type]
    images = steps * sizing.placement().images
    kinds: dict[str, dict[nn.Module, int]] = {}
    for path, kept_bytes in footprint.block_bytes.items():
        if kept_bytes >= SMALLEST_BLOCK_BYTES:
            block = denoiser.get_submodule(path)
            kinds.setdefault(_kind_of(block), {})[block] = kept_bytes
    chosen: list[nn.Module] = []
    for blocks in kinds.values():
        seconds_saved = images * prices.seconds_saved_per_gb * sum(blocks.values()) / 1e9
        if seconds_saved >= MARGIN * prices.seconds_to_compile:
            chosen += blocks
    return chosen
