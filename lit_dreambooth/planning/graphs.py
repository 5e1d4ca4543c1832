"""Where CUDA graphs are worth their memory and the time that recording them takes."""

import logging
import math
import statistics
from dataclasses import dataclass

from lit_dreambooth.model.model import Model
from lit_dreambooth.planning.memory import Footprint, Placement
from lit_dreambooth.planning.planner import Sizing

log = logging.getLogger(__name__)

FEWEST_STEPS = 100
FEWEST_REPLAYS = 10
"""Recording and checking a shape costs about five eager passes."""
LEAST_SPEED_UP = 1.05
LEAST_SPEED_UP_WITHOUT_OVERLAP = 3.0
"""Eager DDP exchanges during the backward pass, two thirds of a pass. A replay cannot, and must make up for that."""
USABLE_SHARE = 0.9
BUSY_BLOCK_BYTES = 256 << 20
"""A block that keeps this much is modelled to occupy an H100 twice as long as the host takes to launch it."""


@dataclass(frozen=True)
class Worth:
    """What a graph must promise for it to be made and kept. The defaults take every graph."""

    fewest_replays: int = 0
    least_speed_up: float = 0.0
    most_bytes: float = math.inf
    """All graphs together may hold this much of the GPU."""


def is_busy(footprint: Footprint, placement: Placement) -> bool:
    """Says whether the host runs ahead of the GPU anyway, as with a large transformer at 1024 px."""
    images = min(placement.micro_batch_size, placement.images)
    return images * statistics.median(footprint.block_bytes.values()) >= BUSY_BLOCK_BYTES


def has_room(footprint: Footprint, placement: Placement, memory: int) -> bool:
    return footprint.peak(placement) + footprint.graph_bytes(placement) < USABLE_SHARE * memory


def would_record(model: Model, footprint: Footprint, placement: Placement, memory: int | None) -> bool:
    """Says whether a run on a GPU of that size records graphs. None is a GPU that is large enough."""
    if footprint.device_type == "cpu" or placement.traits.stage or placement.offloaded or placement.steps_in_backward:
        return False
    if placement.modulates_ahead:
        return False
    if model.keys.cuda_graphs is not None:
        return model.keys.cuda_graphs
    is_long = not 0 <= model.trainer.max_steps < FEWEST_STEPS
    return is_long and not is_busy(footprint, placement) and (memory is None or has_room(footprint, placement, memory))


def worth(sizing: Sizing, steps: float) -> Worth | None:
    """Says what a run of so many steps asks of a graph, or gives None if it should record none."""
    if steps < FEWEST_STEPS:
        return None
    footprint = sizing.footprint()
    placement = sizing.placement()
    if is_busy(footprint, placement):
        return None
    if not has_room(footprint, placement, sizing.device_memory):
        log.info("CUDA graphs are off, since the device has too little spare memory for them.")
        return None
    # A LoRA's gradients all come at the end of the backward pass, so it has no overlap to lose.
    loses_overlap = sizing.model.parallel.ranks.size > 1 and not sizing.model.spec.lora
    speed_up = LEAST_SPEED_UP_WITHOUT_OVERLAP if loses_overlap else LEAST_SPEED_UP
    return Worth(FEWEST_REPLAYS, speed_up, most_bytes=footprint.graph_bytes(placement))
