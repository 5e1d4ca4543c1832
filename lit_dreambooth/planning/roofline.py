"""Models a pass's time on a card that is not at hand, from its operators on empty tensors.

Each kernel takes the longer of its arithmetic and its memory traffic. The host must also launch each of them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from lit_dreambooth.planning.cards import Card

LEAST_KERNEL_SECONDS = 2e-6
HOST_SECONDS_PER_KERNEL = 15e-6
ATTENTION_SLOWDOWN = 1.5
"""Fused attention reaches less of a card's arithmetic than a matrix product does."""
ATTENTION_BACKWARD = 2.5
"""Its backward pass has this many times the arithmetic of its forward pass."""


@dataclass
class Kernels:
    card: Card
    count: int = 0
    flops: float = 0.0
    device_seconds: float = 0.0

    @property
    def host_seconds(self) -> float:
        return self.count * HOST_SECONDS_PER_KERNEL

    def add(self, flops: float, tensors: Any, slowdown: float = 1.0) -> None:
        # An expanded tensor is read once.
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tree_leaves(tensors) if isinstance(t, Tensor))
        self.count += 1
        self.flops += flops
        card = self.card
        self.device_seconds += max(slowdown * flops / card.flops, moved / card.bytes_per_second, LEAST_KERNEL_SECONDS)


class _Attention(torch.autograd.Function):
    """On empty tensors torch would spell attention out, where a card has one kernel."""

    @staticmethod
    def forward(context: Any, kernels: Kernels, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.kernels = kernels
        context.inputs = [torch.empty_like(one) for one in (query, key, value)]
        context.flops = 4 * query.numel() * key.shape[-2]
        kernels.add(context.flops, (query, key, value, query), ATTENTION_SLOWDOWN)
        return torch.empty_like(query)

    @staticmethod
    def backward(context: Any, *gradient: Tensor) -> tuple[Tensor | None, ...]:
        context.kernels.add(ATTENTION_BACKWARD * context.flops, (context.inputs, context.inputs), ATTENTION_SLOWDOWN)
        return None, *context.inputs


class _FusedAttention(TorchFunctionMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            inputs = args[:3] or [(kwargs or {})[name] for name in ("query", "key", "value")]
            return _Attention.apply(self._kernels, *inputs)
        return func(*args, **(kwargs or {}))


class _Counting(TorchDispatchMode):
    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if not func.is_view and not name.startswith(("empty", "new_empty", "_unsafe_view")):
            formula = flop_registry.get(func.overloadpacket)
            self._kernels.add(formula(*args, **kwargs, out_val=result) if formula else 0, (args, result))
        return result


def count(forward: Callable[[], Tensor], card: Card, recomputed_share: float) -> Kernels:
    """Runs a forward pass on the meta device, and its backward pass. That share of the first is computed again."""
    kernels = Kernels(card)
    with torch.device("meta"), torch.enable_grad(), _Counting(kernels):
        with _FusedAttention(kernels):
            loss = forward().sum()
        again = [recomputed_share * figure for figure in (kernels.count, kernels.flops, kernels.device_seconds)]
        loss.backward()
    return Kernels(card, kernels.count + round(again[0]), kernels.flops + again[1], kernels.device_seconds + again[2])
