"""Weights that an optimizer updates as one flat tensor."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

CHUNK_SIZE = 2**23
"""A chunk holds at most this many weights, or as many as the largest tensor. That bounds a step's temporaries."""


def split(weights: Sequence[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Cuts the list into runs of at most `size` elements."""
    run: list[Tensor] = []
    held = 0
    for weight in weights:
        if run and held + weight.numel() > size:
            yield run
            run = []
            held = 0
        run.append(weight)
        held += weight.numel()
    yield run


def _starts(sizes: Sequence[int], alignment: int) -> list[int]:
    """Gives where each tensor starts in a flat one, and then where the last ends."""
    padded = (alignment * math.ceil(size / alignment) for size in sizes)
    return list(itertools.accumulate(padded, initial=0))


class Chunk:
    """It takes over the state of contiguous weights of one group, which have made equally many steps.

    Each weight keeps the library's own keys and shapes in the optimizer's state, as views of the chunk's tensors.
    """

    def __init__(
        self, group: dict[str, Any], weights: list[Tensor], states: list[dict[str, Any]], alignment: int
    ) -> None:
        self.group = group
        self.weights = weights
        self.states = states
        self.device = weights[0].device
        sizes = [weight.numel() for weight in weights]
        *starts, self._size = _starts(sizes, alignment)
        self._is_padded = self._size != sum(sizes)
        self._places = [(weight.shape, weight.stride(), start) for weight, start in zip(weights, starts, strict=True)]
        self.state: dict[str, Tensor] = {}
        self.step = torch.full((), int(states[0]["step"]), dtype=torch.float64, device=self.device)
        for state in states:
            state["step"] = self.step

    def join_state(self, key: str, alignment: int = 1, padding: int = 0) -> None:
        """Moves the weights' tensors of that key into the flat `state[key]`."""
        tensors = [state[key] for state in self.states]
        *starts, size = _starts([tensor.numel() for tensor in tensors], alignment)
        flat = torch.full((size,), padding, dtype=tensors[0].dtype, device=self.device)
        for state, tensor, start in zip(self.states, tensors, starts, strict=True):
            state[key] = flat[start : start + tensor.numel()].view(tensor.shape).copy_(tensor)
        self.state[key] = flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*place) for place in self._places]

    def gather(self, tensors: list[Any]) -> Tensor:
        """Gives a flat copy of tensors that have the weights' shapes."""
        allocate = torch.zeros if self._is_padded else torch.empty
        flat = allocate(self._size, dtype=self.weights[0].dtype, device=self.device)
        torch._foreach_copy_(self._views(flat), tensors)
        return flat

    def gradient(self, divisor: Tensor) -> Tensor:
        return self.gather([weight.grad for weight in self.weights]).div_(divisor)

    def descend(self, direction: Tensor, rate: float | Tensor, weight_decay: float, skip: Tensor) -> None:
        """Takes `rate * (direction + weight_decay * weight)` from each weight, unless `skip` is true."""
        sgd(
            self.weights,
            self._views(direction),
            [None] * len(self.weights),
            fused=True,
            found_inf=skip.float(),
            lr=rate.float() if isinstance(rate, Tensor) else rate,  # type: ignore[arg-type]
            weight_decay=weight_decay,
            momentum=0,
            dampening=0,
            nesterov=False,
            maximize=False,
        )


def assign(target: Tensor, value: Tensor, unless: Tensor) -> None:
    torch.where(unless, target, value, out=target)
