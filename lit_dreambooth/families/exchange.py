"""How the ranks that split an image pass tokens to each other, and their gradients back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

Pending = Callable[[], Tensor]
"""It waits for a transfer that is under way, and gives the result."""


class Exchange:
    """This one sends nothing: it acts as if all ranks held the same tokens, so that a share can be timed or sized.

    Tensors are cut and joined along their first axis, and are contiguous.
    """

    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size = size
        self.rank = rank
        self.is_alone = False
        self.is_timed = False

    def gather(self, own: Tensor) -> Pending:
        """Gives every rank's tokens, in the ranks' order."""
        return lambda: torch.cat([own] * self.size)

    def swap(self, parts: Tensor) -> Pending:
        """Sends each rank its part, and gives the parts that came, in the ranks' order."""
        return parts.clone

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Meanwhile nothing is sent, so a trial pass may fail on one rank without leaving the others waiting."""
        self.is_alone = True
        try:
            yield
        finally:
            self.is_alone = False

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Only a step's own passes are timed. A CUDA graph cannot record the stopwatch."""
        self.is_timed = True
        try:
            yield
        finally:
            self.is_timed = False


class Swap:
    """Swaps parts between the ranks, and in the backward pass their gradients.

    Autograd runs later operators first. So what is computed between a swap's start and its end hides it in both
    directions.
    """

    def __init__(self, exchange: Exchange, parts: Tensor) -> None:
        self._line = _Line(exchange)
        self._ticket = _Start.apply(parts, self._line)

    def finish(self) -> Tensor:
        received: Tensor = _Finish.apply(self._ticket, self._line)
        return received


class _Line:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._under_way: list[Pending] = []

    def send(self, parts: Tensor) -> Tensor:
        """Gives an empty tensor, which ties the two ends together for autograd."""
        self._under_way.append(self._exchange.swap(parts.detach().contiguous()))
        return parts.new_empty(0)

    def receive(self) -> Tensor:
        return self._under_way.pop()()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parts: Tensor, line: _Line) -> Tensor:
        context.line = line
        return line.send(parts)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, None]:
        return context.line.receive(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _ticket: Tensor, line: _Line) -> Tensor:
        context.line = line
        return line.receive()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return context.line.send(gradients[0]), None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, own: Tensor, exchange: Exchange) -> Tensor:
        context.exchange = exchange
        return exchange.gather(own.detach().contiguous())()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        exchange = context.exchange
        return exchange.size * gradients[0].chunk(exchange.size)[exchange.rank], None


def gathered(exchange: Exchange, own: Tensor) -> Tensor:
    """Gathers tokens from which all ranks compute the same, so that the sum of their gradients needs no sending."""
    everyones: Tensor = _Gathered.apply(own, exchange)
    return everyones
