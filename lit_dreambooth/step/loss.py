"""The module's loss, as a step's runner sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from lit_dreambooth.data.contract import MicroBatch
from lit_dreambooth.errors import UserError


class Muting:
    """Keeps what a subclass logs in its loss out of the log, where that loss belongs to no step."""

    def __init__(self) -> None:
        self.is_on = False
        self.has_used_trainer = False
        """A muted loss has logged, or has read something of the Trainer's, such as the step."""

    @contextmanager
    def __call__(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = was_on


@dataclass(frozen=True)
class Loss:
    losses: Callable[[MicroBatch], Tensor]
    backward: Callable[[Tensor], None]
    constants: Callable[[], object]
    """Gives the numbers that the loss may read, which a CUDA graph would fix."""
    muted: Muting
    can_replay: bool
    subclass: str | None
    """This names the user's class, whose loss may draw random numbers."""

    def __call__(self, images: MicroBatch) -> Tensor:
        losses = self.losses(images)
        if losses.shape != images.weights.shape:
            raise UserError(
                f"{self.subclass}.losses gave the shape {tuple(losses.shape)}. It must give one number "
                "for each image, multiplied by the batch's `weights`, or the model would depend on the devices."
            )
        return losses


def can_replay(module_class: type) -> bool:
    """A declaration holds for the `losses` and `errors` of its own class and its bases, and for no later ones."""
    for owner in module_class.__mro__:
        if "can_replay_loss" in vars(owner):
            return bool(vars(owner)["can_replay_loss"])
        if {"losses", "errors"} & vars(owner).keys():
            return False
    return False
