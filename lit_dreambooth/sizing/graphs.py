"""Where CUDA graphs are worth their memory and the time that recording them takes."""

import logging

from lit_dreambooth.sizing.planner import WEIGHT_BYTES, Sizing
from lit_dreambooth.training.graphs import Worth

log = logging.getLogger(__name__)

FEWEST_STEPS = 100
FEWEST_REPLAYS = 10
"""Recording and checking a shape costs about five eager passes."""
LEAST_SPEED_UP = 1.05
LEAST_SPEED_UP_WITHOUT_OVERLAP = 3.0
"""Eager DDP exchanges during the backward pass, two thirds of a pass. A replay cannot, and must make up for that."""
USABLE_SHARE = 0.9


def has_room(sizing: Sizing) -> bool:
    """The graphs' pool holds one pass for good. Sampling, and the shapes that have no graph, need theirs beside it."""
    footprint = sizing.footprint()
    placement = sizing.placement()
    per_image = footprint.bytes_of_image(placement.checkpointing)
    pool = per_image * min(placement.micro_batch_size, placement.images) + footprint.element_bytes * footprint.trained
    gradients = WEIGHT_BYTES * footprint.trained
    return footprint.peak(placement) + pool + gradients < USABLE_SHARE * sizing.device_memory


def worth(sizing: Sizing, steps: float) -> Worth | None:
    """Says what a run of so many steps asks of a graph, or gives None if it should record none."""
    if steps < FEWEST_STEPS:
        return None
    if not has_room(sizing):
        log.info("CUDA graphs are off, since the device has too little spare memory for them.")
        return None
    # A LoRA's gradients all come at the end of the backward pass, so it has no overlap to lose.
    loses_overlap = sizing.model.parallel.ranks.size > 1 and not sizing.model.lora
    return Worth(FEWEST_REPLAYS, LEAST_SPEED_UP_WITHOUT_OVERLAP if loses_overlap else LEAST_SPEED_UP)
