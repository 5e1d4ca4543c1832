"""Times a device's share of a step from shapes alone, so that `doctor` needs no weights and little memory."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.sync import overheads
from lit_dreambooth.parallel.sync.cost import Shape, Sync, Workload
from lit_dreambooth.storage.tensorfile import Lazy

SECONDS = 3.0
SAMPLED_WEIGHTS = 50_000_000
_FEWEST_CALLS = 4
_MOST_CALLS = 20
_UNIFORM_WEIGHT_BOUND = 0.03
_NORMAL_WEIGHT_STD = 0.02


def _needs_another_call(times: list[float]) -> bool:
    if not times:
        return True
    if times[0] >= 10 * SECONDS:  # Repeating such slow work would keep the user waiting for minutes.
        return False
    return len(times) < _FEWEST_CALLS or (sum(times) < SECONDS and len(times) < _MOST_CALLS)


def typical_seconds(work: Callable[[], object], device: torch.device, ranks: Ranks | None = None) -> float:
    """Returns the median time of a few calls. The first warms up, and counts only if there is no time for another.

    `ranks` that work together make equally many calls.
    """
    ranks = ranks or Ranks()
    times: list[float] = []
    while _needs_another_call(times):
        times.append(max(ranks.share(timed(work, device))))
    return statistics.median(times[1:] or times)


def _is_gain(name: str, empty: Tensor) -> bool:
    """A norm's gain near 0 would give denormal numbers, which are slow on a CPU."""
    return empty.ndim == 1 and name.endswith(".weight")


def noise_weights(network: nn.Module) -> dict[str, Lazy]:
    """Returns random weights, for a strategy to load in place of the base's."""

    def draw(is_gain: bool, shape: Shape) -> Tensor:
        if is_gain:
            return torch.ones(shape)
        return torch.empty(shape).uniform_(-_UNIFORM_WEIGHT_BOUND, _UNIFORM_WEIGHT_BOUND)

    return {
        name: Lazy(tuple(empty.shape), torch.float32, partial(draw, _is_gain(name, empty), tuple(empty.shape)))
        for name, empty in network.named_parameters()
        if empty.is_meta
    }


def fill_with_noise(network: nn.Module, device: torch.device) -> None:
    """All weights of a type share one buffer, and each gradient is dropped as it comes."""
    largest = max(parameter.numel() for parameter in network.parameters())
    noise = _NORMAL_WEIGHT_STD * torch.randn(largest, device=device)
    dtypes = {parameter.dtype for parameter in network.parameters()}
    buffers = {dtype: noise.to(dtype) for dtype in dtypes}
    for name, empty in [(name, one) for name, one in network.named_parameters() if one.is_meta]:
        owner, _, attribute = name.rpartition(".")
        shared = buffers[empty.dtype][: empty.numel()]
        value = torch.ones_like(empty, device=device) if _is_gain(name, empty) else shared
        parameter = nn.Parameter(value.view(empty.shape), empty.requires_grad)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        setattr(network.get_submodule(owner), attribute, parameter)
    network.to(device)


def update_seconds(
    shapes: Sequence[Shape],
    build: Callable[[list[nn.Parameter]], Optimizer],
    device: torch.device,
    sampled: int = SAMPLED_WEIGHTS,
) -> float:
    weights, factor = overheads.sample(shapes, device, sampled)
    optimizer = build(weights)

    def update() -> None:
        nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        optimizer.step()

    return factor * typical_seconds(update, device)


def compress_seconds(shapes: Sequence[Shape], rank: int, device: torch.device) -> float:
    """Times PowerSGD's own arithmetic, with no exchange."""
    timing = partial(typical_seconds, device=device)
    return overheads.priced(Workload(shapes, 2, 0.0), Sync("powersgd", rank=rank), device, timing).compress_seconds
