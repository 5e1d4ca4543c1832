"""Prices a memory plan in seconds, from a pass's arithmetic alone. It is quick enough to rank hundreds of plans."""

from lit_dreambooth.model.memory_plan import MemoryPlan
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.planning.memory import Footprint, Placement
from lit_dreambooth.planning.roofline import ATTENTION_BACKWARD, ATTENTION_SLOWDOWN, RECOMPUTED_PRODUCTS

LINK_BYTES_PER_SECOND = 12 * 10**9
"""This is usual between a host and a card with 16 lanes of PCIe 3.0, or 8 of 4.0."""
OFFLOADING_MUST_GAIN = 1.1
"""It takes RAM, and the link may be much slower than is assumed. So it must promise to be this much faster."""
UNHIDDEN_SHARE = 0.05
"""This much of a copy is taken to delay the step all the same."""
AHEAD_MUST_GAIN = 1.001
"""Modulations that are computed ahead take RAM too, and a little time."""


def image_seconds(footprint: Footprint, placement: Placement, plan: MemoryPlan, card: Card) -> float:
    """An offloaded block is copied once in each direction, and each copy hides behind that direction's work alone."""
    images = min(placement.micro_batch_size, placement.images)
    gain = card.gain_in(plan.quantize) if plan.quantized_matmul else 1
    products = images * footprint.product_flops / card.flops / gain
    attention = images * ATTENTION_SLOWDOWN * footprint.attention_flops / card.flops
    again = RECOMPUTED_PRODUCTS * products + (0 if plan.keep_attention else attention)
    backward = products * (1 if footprint.waiting_bytes else 2) + ATTENTION_BACKWARD * attention
    copying = footprint.offloaded_bytes(placement) / LINK_BYTES_PER_SECOND
    seconds = max(products + attention, copying) + max(backward + plan.gradient_checkpointing * again, copying)
    seconds += UNHIDDEN_SHARE * 2 * copying
    penalty = (OFFLOADING_MUST_GAIN if plan.offload_blocks else 1) * (AHEAD_MUST_GAIN if plan.modulations_ahead else 1)
    return penalty * seconds / images
