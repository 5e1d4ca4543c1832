"""What each `sync` mode sends, how long that takes on a link, and which one `auto` takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from lit_dreambooth.parallel.sync.four_bit_layout import BYTES_PER_NUMBER
from lit_dreambooth.parallel.traits import traits_of
from lit_dreambooth.settings import POWERSGD_RANK, Mode

Shape = tuple[int, ...]

# `auto` goes no further than what tools/benchmarks/sync_quality.py has passed: see docs/performance.md.
PERIODS = (4, 8, 16, 32)
TARGET_SHARE = 0.1
TOLERATED_SHARE = 0.15
HIDDEN_SHARE = 0.8
"""Sending that goes on beside the steps is taken to be hidden while it needs at most this much of their time."""
TARGET_LINK_USE = 0.5
"""A period uses at most this much of the link, since a full link holds up each step as soon as it slows a little."""


@dataclass(frozen=True)
class Sync:
    mode: Mode = "exact"
    period: int = 16
    rank: int = POWERSGD_RANK

    @property
    def trains_apart(self) -> bool:
        return self.mode in ("local", "sparse")

    @property
    def keys(self) -> dict[str, int]:
        """Gives the config's other keys that this mode reads."""
        if self.trains_apart:
            return {"sync_period": self.period}
        return {"sync_rank": self.rank} if self.mode == "powersgd" else {}

    def __str__(self) -> str:
        if self.trains_apart:
            return f"{self.mode} (averaging every {self.period} steps)"
        return f"powersgd (rank {self.rank})" if self.mode == "powersgd" else self.mode

    @property
    def flags(self) -> str:
        return " ".join(f"--{key} {value}" for key, value in {"sync": self.mode, **self.keys}.items())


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


def pipeline_bytes(stages: int, copies: int, images: int, crossing: int, trained: int) -> float:
    """What a stage sends in a step. An image's activation has `crossing` bytes, and so has its gradient."""
    return images * crossing * min(stages - 1, 2) + 4 * trained / stages * ring_share(copies)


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
    """Whether its optimizer rules out the modes in which ranks train apart."""
    casting_seconds: float = 0.0
    """Rounding the gradients to bf16 and back takes this long."""
    averaging_seconds: float = 0.0
    """One average of `local` takes this long beside the link, mostly for copies to the host and back."""
    streaming_seconds: float = 0.0
    """A period of `sparse` takes this long beside the link."""
    alone_seconds: float | None = None
    """One device takes this long for the images of all. With None, its time is taken to grow in step with them."""

    def bytes_per_step(self, sync: Sync) -> float:
        """What each rank sends, on average."""
        weights = sum(map(math.prod, self.shapes))
        reduced: float = 4 * weights
        if sync.mode == "bf16":
            reduced = 2 * weights
        elif sync.mode == "local":
            reduced = 2 * weights / sync.period
        elif sync.mode == "sparse":
            reduced = BYTES_PER_NUMBER * weights / sync.period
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
        rounds = {"powersgd": 2, "sparse": 2, "local": 1 / sync.period}.get(sync.mode, 1)
        on_link = self.bytes_per_step(sync) / link.bytes_per_second + rounds * link.latency
        if sync.mode == "sparse":
            on_link = max(0.0, on_link - HIDDEN_SHARE * self.compute_seconds)
        overheads = {
            "bf16": self.casting_seconds,
            "powersgd": self.compress_seconds,
            "local": self.averaging_seconds / sync.period,
            "sparse": self.streaming_seconds / sync.period,
        }
        return on_link + overheads.get(sync.mode, 0.0)

    def step_seconds(self, sync: Sync, link: Link) -> float:
        return self.compute_seconds + self.exchange_seconds(sync, link)

    def share(self, sync: Sync, link: Link) -> float:
        return self.exchange_seconds(sync, link) / self.step_seconds(sync, link)

    def local(self, link: Link, mode: Mode = "local") -> Sync:
        """With the shortest period that meets the target, or else the longest tested."""
        choices = [Sync(mode, period=period) for period in PERIODS]
        most_bytes = TARGET_LINK_USE * self.compute_seconds * link.bytes_per_second
        roomy = (sync for sync in choices if self.bytes_per_step(sync) <= most_bytes)
        return next((sync for sync in roomy if self.share(sync, link) <= TARGET_SHARE), choices[-1])

    def modes(self, link: Link) -> list[Sync]:
        """The most exact first."""
        modes = [Sync("exact"), Sync("bf16"), Sync("powersgd")]
        return modes if self.needs_ranks_alike else [*modes, self.local(link), self.local(link, "sparse")]

    def choose(self, link: Link) -> Sync:
        modes = self.modes(link)
        fast_enough = (sync for sync in modes if self.share(sync, link) <= TOLERATED_SHARE)
        return next(fast_enough, min(modes, key=lambda sync: self.share(sync, link)))

    def times(self, factor: float) -> "Workload":
        """With that many times the images in a step."""
        more = self.compute_seconds
        if self.alone_seconds is not None and self.devices > 1:
            more = min(max(self.alone_seconds - self.compute_seconds, 0.0) / (self.devices - 1), more)
        return replace(self, compute_seconds=self.compute_seconds + (factor - 1) * more)
