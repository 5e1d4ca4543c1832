"""Gradient checkpointing that computes no more again than the backward pass reads."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from lit_dreambooth.families import splitting
from lit_dreambooth.model.transforms.compiling import is_compiled

aten = torch.ops.aten
ATTENTIONS = [
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
]
Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]
"""A block's forward pass runs in the first, and runs again in the second."""


def recomputed_count(share: float, blocks: int) -> int:
    """So many blocks are computed again. They are the first ones, whose turn comes when the others' memory is free."""
    return math.ceil(round(share * blocks, 6))


def _keeping_attention_when_compiled() -> Contexts:
    contexts: Contexts = create_selective_checkpoint_contexts(ATTENTIONS)
    return contexts


class _Attentions(TorchDispatchMode):
    """Keeps their results, or gives them back. torch's own modes want all other operators to recur too."""

    def __init__(self, kept: deque[Any], is_again: bool) -> None:
        super().__init__()
        self._kept = kept
        self._is_again = is_again

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func not in ATTENTIONS:
            return func(*args, **(kwargs or {}))
        if self._is_again and self._kept:
            return self._kept.popleft()
        result = func(*args, **(kwargs or {}))
        if not self._is_again:
            self._kept.append(tree_map_only(Tensor, Tensor.detach, result))
        return result


def _keeping_attention() -> Contexts:
    kept: deque[Any] = deque()
    return _Attentions(kept, is_again=False), _Attentions(kept, is_again=True)


class _NoProducts(TorchDispatchMode):
    """NaN stands in for each product, so that a reader could not go unnoticed."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func in (aten.mm.default, aten.addmm.default):
            left, right = args[-2:]
            return left.new_full((len(left), right.shape[1]), math.nan)
        return func(*args, **(kwargs or {}))


def _without_product(layer: nn.Module, inputs: Tensor) -> Any:
    with _NoProducts():
        return type(layer).forward(layer, inputs)


@contextmanager
def _leaving_out(layers: Sequence[nn.Module], *others: AbstractContextManager[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in others:
            stack.enter_context(context)
        for layer in layers:
            vars(layer)["forward"] = partial(_without_product, layer)
            stack.callback(vars(layer).pop, "forward")
        yield


@dataclass
class Checkpointing:
    """diffusers calls this in place of each block."""

    kept: set[nn.Module]
    """These blocks keep their activations."""
    keeps_attention: bool
    has_dropout: bool
    """Keeping the random state costs the host time in each block, and cannot be recorded in a CUDA graph."""
    is_whole_transformer: bool = False
    """Its checkpoints may lie inside the compiled blocks, where the compiler drops all that is not read."""
    closing_layers: tuple[str, ...] = ()
    """The backward pass reads no output of these layers of a block."""

    def __call__(self, block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if block in self.kept:
            return block(*args, **kwargs)
        is_split = splitting.place()[1] > 1  # Its exchanges break the compiler's graph.
        if is_compiled(block) and self.is_whole_transformer and not (is_split or self.has_dropout):
            inside = {"context_fn": _keeping_attention_when_compiled} if self.keeps_attention else {}
            return block(*args, **kwargs, recompute=inside)
        contexts = partial(self._contexts, block, is_split)
        return checkpoint(
            block, *args, use_reentrant=False, preserve_rng_state=self.has_dropout, context_fn=contexts, **kwargs
        )

    def _contexts(self, block: nn.Module, is_split: bool) -> Contexts:
        keeps = self.keeps_attention and (is_split or not is_compiled(block))
        first, again = _keeping_attention() if keeps else (nullcontext(), nullcontext())
        if is_split:
            first, again = splitting.checkpoint_contexts(first, again)
        if is_compiled(block) or not self.closing_layers:
            return first, again
        layers = [getattr(one, "base_layer", one) for name, one in block.named_modules() if name in self.closing_layers]
        return first, _leaving_out(layers, again)
