"""Trying a pass between steps, so that a faster way to compute it can be held against the eager one."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.parallel.clock import timed

log = logging.getLogger(__name__)

Pass = Callable[[MicroBatch], Tensor]
"""It adds a micro-batch's gradients to the weights', and gives the images' losses."""

SAMPLED_VALUES = 1024
"""About so many values of each gradient are compared, since a copy of all of them may not fit."""


class Differs(Exception):
    """The faster way did not give what the eager one gives."""


def tensors_of(images: MicroBatch) -> dict[tuple[str, ...], Tensor]:
    found: dict[tuple[str, ...], Tensor] = {}
    for name, value in vars(images).items():
        if isinstance(value, Tensor):
            found[(name,)] = value
        elif isinstance(value, dict):
            found |= {(name, key): value[key] for key in sorted(value)}
    return found


def shape_of(images: MicroBatch) -> Hashable:
    """Is equal for micro-batches that one graph can serve."""
    shapes = [(name, tensor.shape, tensor.dtype) for name, tensor in tensors_of(images).items()]
    return (*shapes, *(images.follows_base or ()))


def warn_of_fallback(what: str, error: Exception, rank: int) -> None:
    """Says in one line that this rank goes on eagerly. Any rank may say so, since the others may not meet the error."""
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    if not isinstance(error, Differs):
        reason = f"{type(error).__name__}: {reason}"
    where = f" on rank {rank}" if rank else ""
    message = f"{what} off{where} ({reason}). Training goes on eagerly, and nothing is lost."
    log.handle(log.makeRecord(log.name, logging.WARNING, __file__, 0, message, (), None))


@contextmanager
def stand_ins(network: nn.Module) -> Iterator[list[Tensor]]:
    """Puts in each trained weight's place another with the same memory and gradient, but none of DDP's hooks."""
    places = [
        (owner, name, weight)
        for owner in network.modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.requires_grad
    ]
    others: list[Tensor] = []
    for owner, name, weight in places:
        other = nn.Parameter(weight.detach())
        other.grad = weight.grad
        setattr(owner, name, other)
        others.append(other)
    try:
        yield others
    finally:
        for owner, name, weight in places:
            setattr(owner, name, weight)


class Outcome(NamedTuple):
    losses: Tensor
    gradients: Tensor
    seconds: float

    @property
    def is_finite(self) -> bool:
        return bool(self.losses.isfinite().all() and self.gradients.isfinite().all())

    def distances(self, other: "Outcome") -> Tensor:
        """Gives the relative differences of the losses and of the gradients."""
        pairs = ((self.losses, other.losses), (self.gradients, other.gradients))
        tiny = torch.finfo(torch.float64).tiny
        return torch.stack([(ours - theirs).norm() / (ours.norm() + tiny) for ours, theirs in pairs])


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def try_pass(network: nn.Module, run: Callable[[], Tensor]) -> Outcome:
    """`run` adds gradients and gives losses. The weights' gradients must be zero or None, and are left so."""
    losses: list[Tensor] = []
    with stand_ins(network) as weights:
        try:
            seconds = timed(lambda: losses.append(run()), weights[0].device)
            samples = [one.flatten()[:: one.numel() // SAMPLED_VALUES | 1].clone() for one in _gradients(weights)]
        finally:
            for gradient in _gradients(weights):
                gradient.zero_()
    return Outcome(losses[0].cpu().double(), torch.cat(samples).cpu().double(), seconds)
