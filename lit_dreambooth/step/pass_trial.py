"""Trying a pass between steps, so that a faster way to compute it can be held against the eager one."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.errors import RunError, first_line
from lit_dreambooth.model.transforms.offloading import is_lora
from lit_dreambooth.parallel.clock import timed

log = logging.getLogger(__name__)

Pass = Callable[[MicroBatch], Tensor]
"""It adds a micro-batch's gradients to the weights', and gives the images' losses."""

SAMPLED_VALUES = 1024
"""About so many values of each gradient are compared, since a copy of all of them may not fit."""
LEAST_WEIGHT = 0.01


class Differs(RunError):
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


def size_of(images: MicroBatch) -> tuple[int, int]:
    """Orders micro-batches by the memory that their passes take: by their latents, and then by their captions."""
    references = sum(moments.numel() // 2 for moments in (images.reference_moments or {}).values())
    return images.noise.numel() + references, sum(tensor.numel() for tensor in tensors_of(images).values())


def warn_of_fallback(what: str, error: Exception, rank: int) -> None:
    """Says in one line that this rank goes on eagerly. Any rank may say so, since the others may not meet the error."""
    reason = first_line(error)
    where = f" on rank {rank}" if rank else ""
    message = f"{what} off{where} ({reason}). Training goes on eagerly, and nothing is lost."
    log.handle(log.makeRecord(log.name, logging.WARNING, __file__, 0, message, (), None))


def _off_zero(weight: Tensor, generator: torch.Generator) -> Tensor:
    noise = LEAST_WEIGHT * torch.randn(weight.shape, generator=generator, device="cpu")
    return weight + noise.to(weight) * (weight.abs().max() < LEAST_WEIGHT)


@contextmanager
def stand_ins(network: nn.Module, off_zero: bool = False) -> Iterator[dict[str, Tensor]]:
    """Puts in each trained weight's place another with the same memory and gradient, but none of DDP's hooks.

    With `off_zero`, an adapter's matrix that is near zero is a copy with noise in it, the same each time. Half of a
    LoRA starts at zero, and until that has grown the other half has no gradient.
    """
    generator = torch.Generator().manual_seed(0)
    places = [
        (f"{path}.{name}", owner, name, weight)
        for path, owner in network.named_modules()
        for name, weight in owner.named_parameters(recurse=False)
        if weight.requires_grad
    ]
    others: dict[str, Tensor] = {}
    try:
        for path, owner, name, weight in places:
            value = _off_zero(weight.detach(), generator) if off_zero and is_lora(path) else weight.detach()
            others[path] = nn.Parameter(value)
            others[path].grad = weight.grad
            setattr(owner, name, others[path])
        yield others
    finally:
        for _, owner, name, weight in places:
            setattr(owner, name, weight)


class Outcome(NamedTuple):
    figures: list[Tensor]
    """These are the losses, and a sample of the gradients of each kind of weight, such as a LoRA's up matrices."""
    seconds: float

    @property
    def is_finite(self) -> bool:
        return all(figure.isfinite().all() for figure in self.figures)

    def distances(self, other: "Outcome") -> Tensor:
        """Gives the relative difference of each figure. So small gradients do not hide behind large ones."""
        pairs = zip(self.figures, other.figures, strict=True)
        tiny = torch.finfo(torch.float64).tiny
        return torch.stack([(ours - theirs).norm() / (ours.norm() + tiny) for ours, theirs in pairs])


def _samples_by_kind(weights: dict[str, Tensor]) -> list[Tensor]:
    samples: dict[str, list[Tensor]] = {}
    for path, weight in weights.items():
        if weight.grad is not None:
            kind = next(filter(is_lora, path.split(".")), "base")
            samples.setdefault(kind, []).append(weight.grad.flatten()[:: weight.numel() // SAMPLED_VALUES | 1].clone())
    return [torch.cat(some) for some in samples.values()]


def try_pass(network: nn.Module, run: Callable[[], Tensor], off_zero: bool = False) -> Outcome:
    """`run` adds gradients and gives losses. The weights' gradients must be zero or None, and are left so."""
    figures: list[Tensor] = []
    with stand_ins(network, off_zero) as weights:
        try:
            seconds = timed(lambda: figures.append(run()), next(iter(weights.values())).device)
            figures += _samples_by_kind(weights)
        finally:
            for weight in weights.values():
                if weight.grad is not None:
                    weight.grad.zero_()
    return Outcome([figure.cpu().double() for figure in figures], seconds)
