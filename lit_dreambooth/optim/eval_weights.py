"""The weights that are sampled, scored and exported.

A schedule-free optimizer takes its gradients at one point, and its result is another: an average, which its `eval`
puts in the weights' place. For every other optimizer the two are the same.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from lit_dreambooth.parallel.strategy import Parallel


def has_eval_weights(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "eval", None)) and callable(getattr(optimizer, "train", None))


@contextmanager
def eval_weights(optimizer: Any, park_on_host: bool = True) -> Iterator[None]:
    """Holds the optimizer's result in the weights, and then leaves them exactly as they were.

    Meanwhile a copy of the weights waits on the host, which spares the device's memory, or on the device, which
    spares time.
    """
    if not has_eval_weights(optimizer):
        yield
        return
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    # The optimizer's own way back rounds, so the number of samples and checkpoints would change the model.
    copies = [weight.detach().to("cpu" if park_on_host else weight.device, copy=True) for weight in weights]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        with torch.no_grad():
            for weight, copy in zip(weights, copies, strict=True):
                weight.copy_(copy)


@contextmanager
def evaluating(network: nn.Module, strategy: Parallel) -> Iterator[None]:
    """Holds the network as it would be exported now: with no dropout, and with the optimizer's eval weights."""
    network.eval()
    try:
        with eval_weights(strategy.optimizer) if strategy.optimizers else nullcontext():
            yield
    finally:
        network.train()
