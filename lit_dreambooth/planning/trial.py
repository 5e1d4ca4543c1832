"""Times a device's share of a step from shapes alone, so that `doctor` needs no weights and little memory."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.model.memory_plan import MemoryPlan
from lit_dreambooth.model.model import Model
from lit_dreambooth.model.network import Network
from lit_dreambooth.parallel.clock import timed
from lit_dreambooth.parallel.ranks import Ranks
from lit_dreambooth.parallel.sync import overheads
from lit_dreambooth.parallel.sync.cost import Shape
from lit_dreambooth.storage.tensorfile import Lazy

SECONDS = 3.0
SAMPLED_WEIGHTS = 50_000_000
_FEWEST_CALLS = 4
_MOST_CALLS = 20
_UNIFORM_WEIGHT_BOUND = 0.03
_NORMAL_WEIGHT_STD = 0.02


def typical_seconds(
    work: Callable[[], object], device: torch.device, ranks: Ranks | None = None, most_calls: int = _MOST_CALLS
) -> float:
    """Returns the median time of a few calls. The first warms up, and counts only if there is no time for another.

    `ranks` that work together make equally many calls.
    """
    ranks = ranks or Ranks()
    times: list[float] = []
    while len(times) < most_calls:
        times.append(max(ranks.share(timed(work, device))))
        is_enough = len(times) >= _FEWEST_CALLS and sum(times) >= SECONDS
        if is_enough or times[0] >= 10 * SECONDS:  # Repeating such slow work would keep the user waiting for minutes.
            break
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


def unfilled_network(model: Model, plan: MemoryPlan) -> Network:
    """Gives the network as that plan would have it, with noise in the blocks that are quantized or offloaded."""
    parallel = model.parallel
    network = Network.planned(model.family, model.keys.train_text_encoder, model.spec.lora, parallel.mixed.dtype, plan)
    if plan.gradient_checkpointing:
        network.recompute_activations(plan.gradient_checkpointing, plan.keep_attention)
    network.load_blocks(None, parallel.root_device)
    return network


def noise_network(model: Model, plan: MemoryPlan) -> Network:
    """It takes almost no memory: all weights of a type share one buffer, and each gradient is dropped as it comes."""
    network = unfilled_network(model, plan)
    device = model.parallel.root_device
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
    return network.to(device)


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
