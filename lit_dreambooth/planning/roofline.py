"""Models a pass's time on a card that is not at hand, from its operators on empty tensors.

Each kernel takes the longer of its arithmetic and its memory traffic. The host must also launch each of them. Tokens
that go to other ranks take the link meanwhile.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from lit_dreambooth.families.exchange import Exchange, Pending
from lit_dreambooth.parallel.sync.cost import Link
from lit_dreambooth.planning.activations import AsOnDevice
from lit_dreambooth.planning.cards import Card
from lit_dreambooth.system.empty_tensors import on_empty_tensors

LEAST_KERNEL_SECONDS = 2e-6
HOST_SECONDS_PER_KERNEL = 15e-6
ATTENTION_SLOWDOWN = 1.5
"""Fused attention reaches less of a card's arithmetic than a matrix product does."""
ATTENTION_BACKWARD = 2.5
"""Its backward pass has this many times the arithmetic of its forward pass."""
RECOMPUTED_PRODUCTS = 2 / 3
"""A checkpoint that leaves out a block's last layers computes about this share of its products again."""
FUSED_SHARE = 0.3
FUSED_SHARE_IN_8_BITS = 0.6
"""Compiled blocks leave this share of the other kernels and of their time: see `tools/benchmark modelled_step`."""


@dataclass(frozen=True)
class Savings:
    """What a real pass saves that one on empty tensors does not show."""

    is_fused: bool = False
    product_gain: float = 1
    keeps_attention: bool = False
    skips_products: bool = False

    @property
    def others_share(self) -> float:
        if self.product_gain > 1:  # Eager kernels would quantize in several passes over 32-bit values.
            return FUSED_SHARE_IN_8_BITS if self.is_fused else 4
        return FUSED_SHARE if self.is_fused else 1


@dataclass
class Kernels:
    card: Card
    savings: Savings = Savings()
    count: float = 0
    product_seconds: float = 0.0
    attention_seconds: float = 0.0
    other_seconds: float = 0.0
    waited_seconds: float = 0.0
    """Beside that, the device waits this long for other ranks' tokens."""
    sent_bytes: int = 0

    @property
    def host_seconds(self) -> float:
        return self.count * HOST_SECONDS_PER_KERNEL

    @property
    def device_seconds(self) -> float:
        return self.product_seconds + self.attention_seconds + self.other_seconds

    def _seconds(self, flops: float, tensors: Any) -> float:
        # An expanded tensor is read once.
        moved = sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tree_leaves(tensors) if isinstance(t, Tensor))
        return max(flops / self.card.flops, moved / self.card.bytes_per_second, LEAST_KERNEL_SECONDS)

    def add(self, flops: float, tensors: Any) -> None:
        if flops:
            self.count += 1
            self.product_seconds += self._seconds(flops / self.savings.product_gain, tensors)
        else:
            self.count += self.savings.others_share
            self.other_seconds += self.savings.others_share * self._seconds(0, tensors)

    def add_attention(self, query: Tensor, key: Tensor, value: Tensor, is_backward: bool) -> None:
        flops = ATTENTION_SLOWDOWN * 4 * query.numel() * key.shape[-2]
        self.count += 1
        if is_backward:
            self.attention_seconds += self._seconds(ATTENTION_BACKWARD * flops, (query, key, value) * 2)
        else:
            self.attention_seconds += self._seconds(flops, (query, key, value, query))


class _Link(Exchange):
    """Sends one transfer after the other, and has the device wait for what has not come yet."""

    def __init__(self, size: int, kernels: Kernels, link: Link) -> None:
        super().__init__(size)
        self._kernels = kernels
        self._link = link
        self._free_at = 0.0

    def _send(self, result: Tensor) -> Pending:
        kernels = self._kernels
        sent = result.nbytes // self.size * (self.size - 1)
        kernels.count += 1
        kernels.sent_bytes += sent
        start = max(self._free_at, kernels.device_seconds + kernels.waited_seconds)
        done_at = self._free_at = start + self._link.latency + sent / self._link.bytes_per_second

        def finish() -> Tensor:
            kernels.waited_seconds = max(kernels.waited_seconds, done_at - kernels.device_seconds)
            return result

        return finish

    def gather(self, own: Tensor) -> Pending:
        return self._send(own.new_empty(self.size * len(own), *own.shape[1:]))

    def swap(self, parts: Tensor) -> Pending:
        return self._send(torch.empty_like(parts))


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


def count(
    forward: Callable[[Exchange], Tensor],
    card: Card,
    recomputed_share: float,
    split: int,
    link: Link | None,
    savings: Savings,
) -> Kernels:
    """Runs a forward pass on the meta device, and its backward pass. That share of the first is computed again.

    `split` ranks share the tokens, over that link or the card's usual one.
    """
    kernels = Kernels(card, savings)
    with on_empty_tensors(), torch.enable_grad(), _Counting(kernels):
        with AsOnDevice(is_gpu=False, norms_in_fp32=False, note=kernels.add_attention):
            loss = forward(_Link(split, kernels, link or card.link)).sum()
        first = replace(kernels)
        loss.backward()
    kernels.count += recomputed_share * first.count
    products = RECOMPUTED_PRODUCTS if savings.skips_products else 1
    kernels.product_seconds += recomputed_share * products * first.product_seconds
    kernels.attention_seconds += 0 if savings.keeps_attention else recomputed_share * first.attention_seconds
    kernels.other_seconds += recomputed_share * first.other_seconds
    return kernels
