"""Times what each `sync` mode costs beside its bytes on the link: its arithmetic, and its copies to the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from lit_dreambooth.parallel.sync.cost import Shape, Sync, Workload
from lit_dreambooth.parallel.sync.local_sgd import Averager
from lit_dreambooth.parallel.sync.powersgd import PowerSGD
from lit_dreambooth.parallel.sync.streaming import Islands, Streamer
from lit_dreambooth.settings import Mode

SAMPLED_WEIGHTS = 16_000_000
FIELDS: dict[Mode, str] = {
    "bf16": "casting_seconds",
    "powersgd": "compress_seconds",
    "local": "averaging_seconds",
    "sparse": "streaming_seconds",
}
"""Each mode's overhead has this name in a `Workload`."""


def sample(shapes: Sequence[Shape], device: torch.device, most: int) -> tuple[list[nn.Parameter], float]:
    """Returns some of the weights, with gradients, and how many times as many there are in all."""
    total = sum(map(math.prod, shapes))
    stride = math.ceil(total / most) | 1  # Odd, since weights and biases alternate.
    weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes[::stride]]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights, total / sum(weight.numel() for weight in weights)


def _without_link(sync: Sync, weights: list[nn.Parameter]) -> Callable[[], object]:
    """Gives the mode's work for all of those weights, once."""
    named = {str(number): weight for number, weight in enumerate(weights)}
    if sync.mode == "powersgd":
        powersgd = PowerSGD(named, sync.rank)
        return lambda: powersgd.exchange(scale=1.0, add_up=lambda _: None, ranks=1)
    if sync.mode == "local":
        return Averager(named, exchanges=False).average
    if sync.mode == "sparse":
        return Streamer(named, sync.period, Islands()).settle
    bucket = torch.cat([weight.detach().flatten() for weight in weights])
    return lambda: bucket.copy_(bucket.bfloat16())


def priced(
    work: Workload, sync: Sync, device: torch.device, seconds_of: Callable[[Callable[[], object]], float]
) -> Workload:
    """Gives the workload with that mode's overhead. `seconds_of` times some work."""
    if sync.mode not in FIELDS:
        return work
    weights, factor = sample(work.shapes, device, SAMPLED_WEIGHTS)
    return replace(work, **{FIELDS[sync.mode]: factor * seconds_of(_without_link(sync, weights))})  # type: ignore[arg-type]
