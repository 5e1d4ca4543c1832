"""Times the link between ranks with the collective that training uses."""

from typing import Any

import torch
import torch.distributed as dist

from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.cost import Link, ring_share
from lit_dreambooth.parallel.ranks import Ranks

SMALLEST_BYTES = 1 << 18
LARGEST_BYTES = 1 << 26
LONG_ENOUGH_SECONDS = 0.15


def measure(ranks: Ranks, device: torch.device, at_most: int = LARGEST_BYTES, group: Any = None) -> Link:
    """Sends ever more, up to `at_most` bytes at once, until that takes long enough to time. All ranks agree."""

    def seconds(size: int) -> float:
        payload = torch.zeros(size // 4, device=device)
        ranks.share(None)
        return max(ranks.share(timed(lambda: dist.all_reduce(payload, group=group), device)))

    latency = min(seconds(4) for _ in range(4))
    size = SMALLEST_BYTES
    while (taken := seconds(size)) < LONG_ENOUGH_SECONDS and 4 * size <= min(at_most, LARGEST_BYTES):
        size *= 4
    taken = min(taken, seconds(size))
    return Link(size * ring_share(dist.get_world_size(group)) / max(taken - latency, taken / 2), latency)
