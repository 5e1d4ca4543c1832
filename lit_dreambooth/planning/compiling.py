"""Which of the denoiser's blocks repay compiling them within a run.

The choice follows from shapes, the GPU's model and the run's whole length, and from no clock, so that a resume makes it
again. docs/performance.md has the origin of the prices.
"""

import torch
from torch import nn

from lit_dreambooth.model.transforms.checkpointing import recomputed_count
from lit_dreambooth.planning import cards
from lit_dreambooth.planning.planner import FEWEST_STEPS_TO_COMPILE, Sizing
from lit_dreambooth.system import gpu

SECONDS_TO_COMPILE = 60
"""Equal blocks take this long together, with an empty cache."""
SAVED_TRAFFIC = 9.0
"""Fused kernels move so many bytes less in a pass, for each byte that the eager block keeps for the backward pass."""
FORWARD_SHARE = 0.4
"""A checkpointed block saves this much more, since its forward pass runs twice."""
FEWEST_STEPS = FEWEST_STEPS_TO_COMPILE
SMALLEST_BLOCK_BYTES = 10**6
"""A block that keeps less is all overhead, of which the prices say nothing."""
MARGIN = 1.5
"""Blocks must be expected to save so many times what they cost."""


def _kind_of(block: nn.Module) -> str:
    """Blocks of one kind share their compiled code."""
    weights = [(name, weight.shape, weight.requires_grad) for name, weight in block.named_parameters()]
    return repr((type(block), weights))


def seconds_per_byte(device: torch.device) -> float:
    """A byte of traffic takes this long. A CPU's step is measured to gain nothing."""
    if not gpu.is_gpu(device):
        return 0.0
    return 1 / cards.of_name(gpu.backend().get_device_name(device)).bytes_per_second


def blocks_that_repay(sizing: Sizing, denoiser: nn.Module, steps: int, byte_seconds: float) -> list[nn.Module]:
    if steps < FEWEST_STEPS:
        return []
    block_bytes = sizing.footprint().block_bytes
    placement = sizing.placement()
    checkpointed = recomputed_count(placement.checkpointing, len(block_bytes))
    kinds: dict[str, dict[nn.Module, float]] = {}
    for place, (path, kept_bytes) in enumerate(block_bytes.items()):
        if kept_bytes >= SMALLEST_BLOCK_BYTES:
            block = denoiser.get_submodule(path)
            saved_bytes = SAVED_TRAFFIC * kept_bytes * (1 + FORWARD_SHARE if place < checkpointed else 1)
            kinds.setdefault(_kind_of(block), {})[block] = saved_bytes
    saved = {kind: steps * placement.images * byte_seconds * sum(blocks.values()) for kind, blocks in kinds.items()}
    # A transformer has few kinds, so all compile once they repay it together. Eager 8-bit products are slow.
    is_transformer = sizing.model.family.denoiser != "unet"
    takes_all = is_transformer and sum(saved.values()) >= SECONDS_TO_COMPILE * len(kinds)
    takes_all |= sizing.model.spec.memory_plan.quantized_matmul and byte_seconds > 0
    repaying = [kind for kind in kinds if takes_all or saved[kind] >= MARGIN * SECONDS_TO_COMPILE]
    return [block for kind in repaying for block in kinds[kind]]
