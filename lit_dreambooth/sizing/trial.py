"""Times a device's share of a step from shapes alone, so that `doctor` needs no weights and little memory."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.cost import Shape
from lit_dreambooth.parallel.powersgd import PowerSGD
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.storage.tensorfile import Lazy

SECONDS = 3.0
SAMPLED_WEIGHTS = 50_000_000


def typical_seconds(work: Callable[[], object], device: torch.device, ranks: Ranks | None = None) -> float:
    """The median of a few calls. The first warms up, and counts only if there is no time for another.

    `ranks` that work together make equally many calls.
    """
    times: list[float] = []
    while not times or (times[0] < 10 * SECONDS and (len(times) < 4 or (sum(times) < SECONDS and len(times) < 20))):
        times.append(max((ranks or Ranks()).share(timed(work, device))))
    return statistics.median(times[1:] or times)


def _is_gain(name: str, empty: Tensor) -> bool:
    """A norm's gain near 0 would give denormal numbers, which are slow on a CPU."""
    return empty.ndim == 1 and name.endswith(".weight")


def noise_weights(network: nn.Module) -> dict[str, Lazy]:
    """For a strategy to load in place of the base's."""

    def draw(is_gain: bool, shape: Shape) -> Tensor:
        return torch.ones(shape) if is_gain else torch.empty(shape).uniform_(-0.03, 0.03)

    return {
        name: Lazy(tuple(empty.shape), torch.float32, partial(draw, _is_gain(name, empty), tuple(empty.shape)))
        for name, empty in network.named_parameters()
    }


def fill_with_noise(network: nn.Module, device: torch.device) -> None:
    """All weights of a type share one buffer, and each gradient is dropped as it comes."""
    largest = max(parameter.numel() for parameter in network.parameters())
    noise = 0.02 * torch.randn(largest, device=device)
    buffers = {dtype: noise.to(dtype) for dtype in {parameter.dtype for parameter in network.parameters()}}
    for name, empty in list(network.named_parameters()):
        owner, _, attribute = name.rpartition(".")
        value = (
            torch.ones_like(empty, device=device) if _is_gain(name, empty) else buffers[empty.dtype][: empty.numel()]
        )
        parameter = nn.Parameter(value.view(empty.shape), empty.requires_grad)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        setattr(network.get_submodule(owner), attribute, parameter)
    network.to(device)


def _sample(shapes: Sequence[Shape], device: torch.device) -> tuple[list[nn.Parameter], float]:
    """Some of the weights, with gradients, and how many times as many there are in all."""
    total = sum(map(math.prod, shapes))
    stride = math.ceil(total / SAMPLED_WEIGHTS) | 1  # Odd, since weights and biases alternate.
    weights = [nn.Parameter(torch.randn(shape, device=device)) for shape in shapes[::stride]]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights, total / sum(weight.numel() for weight in weights)


def update_seconds(
    shapes: Sequence[Shape], build: Callable[[list[nn.Parameter]], Optimizer], device: torch.device
) -> float:
    weights, factor = _sample(shapes, device)
    optimizer = build(weights)

    def update() -> None:
        nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        optimizer.step()

    return factor * typical_seconds(update, device)


def compress_seconds(shapes: Sequence[Shape], rank: int, device: torch.device) -> float:
    """PowerSGD's own arithmetic."""
    weights, factor = _sample(shapes, device)
    powersgd = PowerSGD({str(number): weight for number, weight in enumerate(weights)}, rank)
    return factor * typical_seconds(lambda: powersgd.exchange(1.0, lambda _: None, 1), device)
