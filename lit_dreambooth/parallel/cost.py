"""What each `sync` mode sends, how long that takes on a link, and which one `auto` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lit_dreambooth.parallel.traits import traits_of
from lit_dreambooth.settings import POWERSGD_RANK, Mode

Shape = tuple[int, ...]

# `auto` goes no further than what tools/benchmarks/sync_quality.py has passed: see docs/performance.md.
PERIODS = (4, 8, 16, 32)
TARGET_SHARE = 0.1
TOLERATED_SHARE = 0.15


@dataclass(frozen=True)
class Sync:
    mode: Mode = "exact"
    period: int = 16
    rank: int = POWERSGD_RANK

    def __str__(self) -> str:
        details = {"local": f"local (averaging every {self.period} steps)", "powersgd": f"powersgd (rank {self.rank})"}
        return details.get(self.mode, self.mode)

    @property
    def flags(self) -> str:
        details = {"local": f" --sync_period {self.period}", "powersgd": f" --sync_rank {self.rank}"}
        return f"--sync {self.mode}{details.get(self.mode, '')}"


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    """That one rank sends, while it receives as much."""
    latency: float = 0.0
    """Seconds for an exchange of a few bytes."""

    def __str__(self) -> str:
        rate = self.bytes_per_second
        return f"{rate / 1e9:.1f} GB/s" if rate >= 1e9 else f"{rate / 1e6:.1f} MB/s"


def ring_share(devices: int) -> float:
    """Bytes that each rank sends in an all-reduce, for each byte reduced."""
    return 2 * (devices - 1) / devices


def sharded_bytes(
    strategy: str, devices: int, nodes: int, passes: int, trained: int, frozen: int, element: int
) -> float:
    """What each rank sends over the slowest link in a step under FSDP or ZeRO. Weights have `element` bytes."""
    traits = traits_of(strategy)
    if traits.hybrid and nodes > 1:
        return 4 * trained * ring_share(nodes)  # A node's ranks share its link, and each sends its own shard.
    half = ring_share(devices) / 2
    if traits.engine == "fsdp":
        return passes * half * (2 * element * (trained + frozen) + 4 * trained)
    if traits.shards_weights:
        return passes * half * element * (2 * (trained + frozen) + trained)
    reductions = passes if traits.shards_gradients else 1
    return half * element * trained * (1 + 2 * reductions)


def is_compressed(shape: Shape, rank: int) -> bool:
    """PowerSGD sends a tensor whole unless its two factors are under half its size."""
    return len(shape) > 1 and 2 * rank * (shape[0] + math.prod(shape[1:])) < math.prod(shape)


@dataclass(frozen=True)
class Workload:
    shapes: Sequence[Shape]
    """Of the trained weights."""
    devices: int
    compute_seconds: float
    """Of one step on each device, with its share of the images and the optimizer."""
    compress_seconds: float = 0.0
    """PowerSGD's own arithmetic."""
    needs_ranks_alike: bool = False
    """Whether its optimizer rules out `sync: local`."""

    def bytes_per_step(self, sync: Sync) -> float:
        """What each rank sends, on average."""
        weights = sum(map(math.prod, self.shapes))
        reduced: float = 4 * weights
        if sync.mode == "bf16":
            reduced = 2 * weights
        elif sync.mode == "local":
            reduced = 2 * weights / sync.period
        elif sync.mode == "powersgd":
            reduced = 4 * sum(
                sync.rank * (shape[0] + math.prod(shape[1:])) if is_compressed(shape, sync.rank) else math.prod(shape)
                for shape in self.shapes
            )
        return reduced * ring_share(self.devices)

    def exchange_seconds(self, sync: Sync, link: Link) -> float:
        """On the safe side: DDP hides part of an exchange behind the backward pass."""
        if self.devices == 1:
            return 0.0
        rounds = {"powersgd": 2, "local": 1 / sync.period}.get(sync.mode, 1)
        arithmetic = self.compress_seconds if sync.mode == "powersgd" else 0.0
        return self.bytes_per_step(sync) / link.bytes_per_second + rounds * link.latency + arithmetic

    def step_seconds(self, sync: Sync, link: Link) -> float:
        return self.compute_seconds + self.exchange_seconds(sync, link)

    def share(self, sync: Sync, link: Link) -> float:
        return self.exchange_seconds(sync, link) / self.step_seconds(sync, link)

    def local(self, link: Link) -> Sync:
        """With the shortest period that meets the target, or else the longest tested."""
        choices = [Sync("local", period=period) for period in PERIODS]
        return next((sync for sync in choices if self.share(sync, link) <= TARGET_SHARE), choices[-1])

    def modes(self, link: Link) -> list[Sync]:
        """The most exact first."""
        modes = [Sync("exact"), Sync("bf16"), Sync("powersgd")]
        return modes if self.needs_ranks_alike else [*modes, self.local(link)]

    def choose(self, link: Link) -> Sync:
        modes = self.modes(link)
        fast_enough = (sync for sync in modes if self.share(sync, link) <= TOLERATED_SHARE)
        return next(fast_enough, min(modes, key=lambda sync: self.share(sync, link)))

    def times(self, factor: float) -> "Workload":
        """With that many times the images in a step."""
        return replace(self, compute_seconds=self.compute_seconds * factor)
