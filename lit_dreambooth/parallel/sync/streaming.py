"""`sync: sparse`: islands of ranks train apart, and average a fragment of their weights behind each step.

The fragments and their overlap with training follow Streaming DiLoCo (arXiv 2501.18512), and the error feedback
MuLoCo (arXiv 2505.23725). An island sends how far a fragment has moved from its anchor, in four bits. Some steps later
it takes that out of its weights, and puts the islands' mean in. So what it has learnt meanwhile stays, and what the
rounding left out is sent with the next move.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from lit_dreambooth.parallel.sync import four_bits
from lit_dreambooth.system import gpu, pinning

STEPS_PER_HOP = 2
"""A move travels to the island that averages it, and the mean travels back. Each hop may take so many steps."""


class Rows(NamedTuple):
    name: str
    rows: slice


def fragments_of(shapes: Mapping[str, torch.Size], count: int) -> list[list[Rows]]:
    """Cuts the weights into that many fragments of about one size, between the rows of a tensor."""
    total = sum(map(math.prod, shapes.values()))
    fragments: list[list[Rows]] = [[] for _ in range(count)]
    before = 0
    for name, shape in shapes.items():
        rows, width = (shape[0], math.prod(shape[1:])) if shape else (1, 1)
        for number, fragment in enumerate(fragments):
            start, stop = (math.ceil((edge * total // count - before) / width) for edge in (number, number + 1))
            if max(start, 0) < min(stop, rows):
                fragment.append(Rows(name, slice(max(start, 0), min(stop, rows))))
        before += rows * width
    return fragments


@dataclass(frozen=True)
class Islands:
    """Only an island's first rank uses the slow link. With the defaults there is one island, and nothing is sent."""

    count: int = 1
    first_ranks: Any = None
    """This is the process group of the islands' first ranks, or None on any other rank."""
    own: Any = None
    """This is the process group of this rank's island, or None if it has no other rank."""


class _Flight:
    """A fragment's move, on its way to becoming the islands' mean."""

    def __init__(self, step: int, sent: Tensor, islands: Islands) -> None:
        self.step = step
        self.sent = sent
        self._islands = islands
        self._received = sent.clone()
        self._is_averaged = False
        self._work: Any = None
        if islands.first_ranks is not None:
            self._work = dist.all_to_all_single(self._received, sent, group=islands.first_ranks, async_op=True)

    def average(self) -> None:
        """Averages this island's share of all moves, and starts to send that to the others."""
        if self._is_averaged:
            return
        self._is_averaged = True
        islands = self._islands
        if self._work is not None:
            self._work.wait()
        self._mean = four_bits.pack(four_bits.unpack(self._received).view(islands.count, -1).mean(dim=0))
        if islands.first_ranks is not None:
            shares = list(self._received.chunk(islands.count))
            self._work = dist.all_gather(shares, self._mean, group=islands.first_ranks, async_op=True)

    def mean(self) -> Tensor:
        self.average()
        if self._work is not None:
            self._work.wait()
        if self._islands.own is not None:
            dist.broadcast(self._received, group=self._islands.own, group_src=0)
        return four_bits.unpack(self._received)


class Streamer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], period: int, islands: Islands) -> None:
        self._parameters = parameters
        self._period = period
        self._islands = islands
        self._hop = min(STEPS_PER_HOP, period // 2)  # A fragment must land before it is sent again.
        self._device = next(iter(parameters.values())).device
        self._fragments = fragments_of({name: weight.shape for name, weight in parameters.items()}, period)
        self._flights: deque[_Flight] = deque()
        self.anchors = {name: self._on_host(weight) for name, weight in parameters.items()}
        """They are the same on all islands. They stay on the host, to cost the device no memory."""

    def _on_host(self, weight: Tensor) -> Tensor:
        if gpu.is_gpu(self._device):
            return pinning.copy_of(weight)
        return weight.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)

    def _fragment(self, step: int, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        return [torch.atleast_1d(tensors[name].detach())[rows] for name, rows in self._fragments[step % self._period]]

    def _fetched(self, anchors: list[Tensor]) -> list[Tensor]:
        return [anchor.to(self._device, non_blocking=True) for anchor in anchors]

    def _send(self, step: int) -> None:
        weights = self._fragment(step, self._parameters)
        if not weights:
            return
        moves = torch._foreach_sub(weights, self._fetched(self._fragment(step, self.anchors)))
        flat = torch.cat([move.reshape(-1) for move in moves])
        padding = -len(flat) % (four_bits.BLOCK * self._islands.count)
        self._flights.append(_Flight(step, four_bits.pack(functional.pad(flat, (0, padding))), self._islands))

    def _land(self, flight: _Flight) -> None:
        weights = self._fragment(flight.step, self._parameters)
        anchors = self._fragment(flight.step, self.anchors)
        sizes = [weight.numel() for weight in weights]

        def pieces(flat: Tensor) -> list[Tensor]:
            return [part.view(like.shape) for part, like in zip(flat[: sum(sizes)].split(sizes), weights, strict=True)]

        mean = flight.mean()
        torch._foreach_add_(weights, pieces(mean - four_bits.unpack(flight.sent)))
        for anchor, moved in zip(anchors, torch._foreach_add(self._fetched(anchors), pieces(mean)), strict=True):
            anchor.copy_(moved, non_blocking=True)

    def _advance(self, step: float) -> None:
        for flight in self._flights:
            if step >= flight.step + self._hop:
                flight.average()
        while self._flights and step >= self._flights[0].step + 2 * self._hop:
            self._land(self._flights.popleft())

    def after_step(self, step: int) -> None:
        self._advance(step)
        self._send(step)
        self._advance(step)

    def settle(self) -> None:
        """Averages all fragments now, and leaves every island with the anchors as its weights."""
        self._advance(math.inf)
        for fragment in range(self._period):
            self._send(fragment)
        self._advance(math.inf)
        for name, weight in self._parameters.items():
            weight.detach().copy_(self.anchors[name], non_blocking=True)

    def in_flight(self) -> dict[str, Tensor]:
        """Gives what `send_again` takes. The anchors can be read once this has returned."""
        if gpu.is_gpu(self._device):
            gpu.backend().synchronize(self._device)
        return {f"sent/{self._period}/{flight.step}": flight.sent for flight in self._flights}

    def send_again(self, saved: Mapping[str, Any]) -> None:
        """A move changes nothing until it lands, so those of another period can be left out with nothing lost."""
        prefix = f"sent/{self._period}/"
        for step in sorted(int(name.removeprefix(prefix)) for name in saved if name.startswith(prefix)):
            self._flights.append(_Flight(step, saved[f"{prefix}{step}"].load().to(self._device), self._islands))
