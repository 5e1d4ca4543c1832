"""Counts what a pass takes of a device, by running the denoiser on empty tensors."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.planning.allocator import Allocator

Size = tuple[int, int]
AttentionNote = Callable[[Tensor, Tensor, Tensor, bool], None]
"""It is told each attention's query, key and value, and whether the pass runs backward."""
BLOCKS_TO_SETTLE = 3
"""After so many blocks of a kind, the next ones find all that they need in the allocator's cache."""


class _FlashAttention(torch.autograd.Function):
    """On empty tensors torch would spell attention out and keep its whole matrix, where a GPU has one kernel."""

    @staticmethod
    def forward(context: Any, note: AttentionNote | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        context.note = note
        context.save_for_backward(query, key, value, output := torch.empty_like(query))
        if note:
            note(query, key, value, False)
        return output

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [torch.empty_like(tensor) for tensor in context.saved_tensors[:3]]
        if context.note:
            context.note(*gradients, True)
        return None, *gradients


class _FusedNorm(torch.autograd.Function):
    """CUDA's RMS norm keeps its input. Elsewhere it is spelled out in fp32, and keeps four times as much."""

    @staticmethod
    def forward(context: Any, inputs: Tensor) -> Tensor:
        context.save_for_backward(inputs, inputs.new_empty(inputs.shape[:-1], dtype=torch.float32))
        return inputs.new_empty(inputs.shape)


class AsOnDevice(TorchFunctionMode):
    """Keeps for the backward pass what a GPU would."""

    def __init__(self, is_gpu: bool, norms_in_fp32: bool, note: AttentionNote | None = None) -> None:
        super().__init__()
        self.note = note
        self.is_gpu = is_gpu
        self.norms_in_fp32 = norms_in_fp32

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            inputs = args[:3] or [(kwargs or {})[name] for name in ("query", "key", "value")]
            return _FlashAttention.apply(self.note, *inputs)
        if self.is_gpu and func in (functional.rms_norm, torch.rms_norm):
            return _FusedNorm.apply(args[0])
        if self.norms_in_fp32 and func in (functional.group_norm, functional.layer_norm):  # As CUDA's autocast does.
            return func(args[0].float(), args[1]).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


class Kept(NamedTuple):
    """What one image's pass keeps for its backward pass, in bytes."""

    plain: int
    checkpointed: int
    by_block: dict[str, int]
    inputs: dict[str, int]
    """A block that is checkpointed keeps only these."""
    gaps: float
    """CUDA's allocator reserves this many times as much."""


def _predict(family: Family, denoiser: nn.Module, images: int, size: Size, tokens: int, dtype: torch.dtype) -> None:
    with torch.device("meta") as meta:
        Inputs.stand_in(family, images, size, tokens, dtype, meta).predict(family, denoiser)


def kept_for_backward(
    family: Family,
    denoiser: nn.Module,
    size: Size,
    tokens: int,
    dtype: torch.dtype,
    mode: AsOnDevice,
    copies: list[Tensor],
) -> Kept:
    """`copies` are those of weights, which are no activations."""
    kept = {
        tensor.untyped_storage()._cdata: tensor for tensor in (*denoiser.parameters(), *denoiser.buffers(), *copies)
    }
    total = [0]
    inputs: dict[str, int] = {}
    inside: dict[str, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage())._cdata not in kept:
            kept[storage._cdata] = tensor
            total[0] += storage.nbytes()
        return tensor

    def enter(path: str, _block: nn.Module, args: tuple, kwargs: dict) -> None:
        inside[path] = inside.get(path, 0) - total[0]
        inputs[path] = (args[0] if args else kwargs["hidden_states"]).nbytes

    def leave(path: str, *_: object) -> None:
        inside[path] += total[0]

    hooks = []
    for path, block in denoiser.named_modules():
        if type(block).__name__ in family.repeated_blocks:
            hooks.append(block.register_forward_pre_hook(partial(enter, path), with_kwargs=True))
            hooks.append(block.register_forward_hook(partial(leave, path)))
    allocator = Allocator()
    saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with torch.enable_grad(), saving, mode, allocator if mode.is_gpu else nullcontext():
        _predict(family, denoiser, 1, size, tokens, dtype)
    for hook in hooks:
        hook.remove()
    working = max(inside.values())  # The gradients in flight, while the largest block runs backward.
    outside = total[0] - sum(inside.values())
    plain = total[0] + working // 2
    checkpointed = outside + sum(inputs.values()) + 3 * working // 2
    return Kept(plain, checkpointed, inside, inputs, gaps=max(allocator.reserved / plain, 1.0))


def reserved_for_sampling(
    family: Family, denoiser: nn.Module, images: int, size: Size, tokens: int, dtype: torch.dtype, mode: AsOnDevice
) -> int:
    """Gives what CUDA's allocator reserves for a forward pass alone. The denoiser is used up."""
    calls: Counter[str] = Counter()
    results: dict[str, Any] = {}

    def run(kind: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        calls[kind] += 1
        if calls[kind] > BLOCKS_TO_SETTLE:
            return tree_map_only(Tensor, torch.empty_like, results[kind])
        result = forward(*args, **kwargs)
        results[kind] = tree_map_only(Tensor, lambda tensor: tensor.new_empty(()).expand(tensor.shape), result)
        return result

    for path, block in denoiser.named_modules():
        if type(block).__name__ in family.repeated_blocks:
            siblings = path.rpartition(".")[0] if family.denoiser != "unet" else path
            block.forward = partial(run, siblings, block.forward)
    with torch.no_grad(), mode, Allocator() as allocator:
        _predict(family, denoiser, images, size, tokens, dtype)
    return allocator.reserved
