"""Cuts a transformer into a pipeline's stages. It needs no weights, and knows no family's layout."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from lit_dreambooth.families.blocks import find_blocks, wrap_calls
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.system.empty_tensors import on_empty_tensors
from lit_dreambooth.weights.components import build_empty

WEIGHT_ALLOWANCE = 1.2
"""To even out the arithmetic, a stage may hold up to this many times its share of the weights."""
CAPTION_TOKENS = 77
"""Stages are balanced for the family's usual resolution, with captions of this length."""
WHY_NO_UNET = (
    "A UNet's skip connections cross every cut, so a pipeline would send far more than one activation an image, and "
    "its levels are too unequal to make even stages."
)


@dataclass
class Unit:
    """A module that the denoiser calls as a whole. It is on one stage."""

    path: str
    weights: int
    flops: int
    output_values: int


def _unit_paths(module: nn.Module, blocks: Sequence[str], prefix: str = "") -> Iterator[str]:
    for name, child in module.named_children():
        holds_blocks = any(inner is not child for inner in find_blocks(child, blocks).values())
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or holds_blocks:
            yield from _unit_paths(child, blocks, f"{prefix}{name}.")
        elif next(child.parameters(), None) is not None:
            yield f"{prefix}{name}"


def units_of(family: Family) -> list[Unit]:
    """Gives the units that one image's pass calls once, in that order. All stages hold whatever else has weights."""
    denoiser = nn.Module.to(build_empty(family, family.denoiser), "meta", torch.float32)
    modules = {path: denoiser.get_submodule(path) for path in _unit_paths(denoiser, family.repeated_blocks)}
    counter = FlopCounterMode(display=False)
    called: list[Unit] = []

    def measure(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = counter.get_total_flops()
        output = call(*args, **kwargs)
        weights = sum(weight.numel() for weight in modules[path].parameters())
        values = sum(leaf.numel() for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
        called.append(Unit(path, weights, counter.get_total_flops() - before, values))
        return output

    with on_empty_tensors() as meta, counter, wrap_calls(modules, measure):
        size = (family.resolution, family.resolution)
        Inputs.stand_in(family, 1, size, CAPTION_TOKENS, torch.float32, meta).predict(family, denoiser)
    calls = Counter(unit.path for unit in called)
    return [unit for unit in called if calls[unit.path] == 1]


def balance(units: Sequence[Unit], count: int) -> list[Sequence[Unit]]:
    """Gives that many runs of units, of which the one with most arithmetic has as little as the weights allow."""
    allowed = WEIGHT_ALLOWANCE * sum(unit.weights for unit in units) / count

    @cache
    def best(start: int, stages: int) -> tuple[tuple[float, int], tuple[int, ...]]:
        """Gives the worst excess of weights and the worst arithmetic from there on, and where each stage ends."""
        options = []
        for end in [len(units)] if stages == 1 else range(start + 1, len(units) - stages + 2):
            (excess, flops), ends = best(end, stages - 1) if stages > 1 else ((0.0, 0), ())
            own = units[start:end]
            excess = max(excess, sum(unit.weights for unit in own) - allowed)
            options.append(((excess, max(flops, sum(unit.flops for unit in own))), (end, *ends)))
        return min(options)

    ends = best(0, count)[1]
    return [units[start:end] for start, end in zip((0, *ends), ends, strict=False)]


def slowest_share(units: Sequence[Unit], count: int) -> float:
    """The busiest of that many stages has this much of the arithmetic."""
    stages = balance(units, min(count, len(units)))
    return max(sum(unit.flops for unit in stage) for stage in stages) / sum(unit.flops for unit in units)
