"""Times the link between ranks with the collective that training uses."""

from typing import Any

import torch
import torch.distributed as dist

from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.sync.cost import Link, ring_share

SMALLEST_BYTES = 1 << 18
LARGEST_BYTES = 1 << 26
LONG_ENOUGH_SECONDS = 0.15
BURST_PROOF_BYTES = 1 << 22
BURST_PROOF_SECONDS = 1.0
"""A shaped link lets a first burst through at full speed, so a smaller send must last this long."""
_FP32_BYTES = 4
_LATENCY_TRIES = 4
_GROWTH = 4


def _is_long_enough(size: int, seconds: float) -> bool:
    return seconds >= (BURST_PROOF_SECONDS if size < BURST_PROOF_BYTES else LONG_ENOUGH_SECONDS)


def measure(ranks: Ranks, device: torch.device, at_most: int = LARGEST_BYTES, group: Any = None) -> Link:
    """Sends ever more, up to `at_most` bytes at once, until that takes long enough to time. All ranks agree."""

    def seconds(size: int) -> float:
        payload = torch.zeros(size // _FP32_BYTES, device=device)
        ranks.share(None)  # All ranks start together, so that no wait for a late one is timed.
        own = timed(lambda: dist.all_reduce(payload, group=group), device)
        return max(ranks.share(own))

    latency = min(seconds(_FP32_BYTES) for _ in range(_LATENCY_TRIES))
    size = SMALLEST_BYTES
    taken = seconds(size)
    while not _is_long_enough(size, taken) and _GROWTH * size <= min(at_most, LARGEST_BYTES):
        size *= _GROWTH
        taken = seconds(size)
    taken = min(taken, seconds(size))
    # On a fast link the latency is most of the time, and noise could leave nothing for the transfer.
    transfer_seconds = max(taken - latency, taken / 2)
    sent_bytes = size * ring_share(dist.get_world_size(group))
    return Link(sent_bytes / transfer_seconds, latency)
