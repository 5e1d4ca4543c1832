"""Counts what a pass takes of a device, by running the denoiser on empty tensors."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lit_dreambooth.families.blocks import find_blocks, wrap_calls
from lit_dreambooth.families.contract import Family
from lit_dreambooth.families.exchange import Exchange, Pending
from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.planning.allocator import Allocator
from lit_dreambooth.system.empty_tensors import on_empty_tensors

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
        self.product_flops = 0
        self.attention_flops = 0
        self.attended_bytes = 0

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if func is functional.scaled_dot_product_attention:
            inputs = args[:3] or [(kwargs or {})[name] for name in ("query", "key", "value")]
            self.attention_flops += 4 * inputs[0].numel() * inputs[1].shape[-2]
            self.attended_bytes += inputs[0].nbytes
            return _FlashAttention.apply(self.note, *inputs)
        if func is functional.linear:
            self.product_flops += 2 * args[0].numel() * len(args[1] if args[1:] else (kwargs or {})["weight"])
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
    """A block that is checkpointed keeps only these, which include what came from other ranks."""
    crossing: int
    """A block's output takes this much."""
    gaps: float
    """CUDA's allocator reserves this many times as much."""
    attended: dict[str, int]
    """A block's attention gives this much."""


def _bytes_in(output: Tensor | Sequence[Tensor | None]) -> int:
    return output.nbytes if isinstance(output, Tensor) else sum(one.nbytes for one in output if one is not None)


class _Receiving(Exchange):
    received = 0

    def swap(self, parts: Tensor) -> Pending:
        self.received += parts.nbytes // self.size * (self.size - 1)
        return super().swap(parts)


def _predict(
    family: Family,
    denoiser: nn.Module,
    images: int,
    size: Size,
    tokens: int,
    dtype: torch.dtype,
    references: Sequence[Size],
    exchange: Exchange | None = None,
) -> None:
    with on_empty_tensors() as meta:
        inputs = Inputs.stand_in(family, images, size, tokens, dtype, meta, references)
        inputs._replace(exchange=exchange).predict(family, denoiser)


def kept_for_backward(
    family: Family,
    denoiser: nn.Module,
    size: Size,
    tokens: int,
    dtype: torch.dtype,
    mode: AsOnDevice,
    copies: list[Tensor],
    split: int = 1,
    references: Sequence[Size] = (),
) -> Kept:
    """`copies` are those of weights, which are no activations. `split` ranks share the tokens."""
    exchange = _Receiving(split)
    kept = {
        tensor.untyped_storage()._cdata: tensor for tensor in (*denoiser.parameters(), *denoiser.buffers(), *copies)
    }
    total = [0]
    inputs: dict[str, int] = {}
    inside: dict[str, int] = {}
    outputs: list[int] = []
    attended: dict[str, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage())._cdata not in kept:
            kept[storage._cdata] = tensor
            total[0] += storage.nbytes()
        return tensor

    def measure(path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = total[0]
        exchange.received = mode.attended_bytes = 0
        output = call(*args, **kwargs)
        inputs[path] = (args[0] if args else kwargs["hidden_states"]).nbytes + exchange.received
        inside[path] = inside.get(path, 0) + total[0] - before
        attended[path] = mode.attended_bytes
        outputs.append(_bytes_in(output))
        return output

    measuring = wrap_calls(find_blocks(denoiser, family.repeated_blocks), measure)
    allocator = Allocator()
    saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with torch.enable_grad(), saving, measuring, mode, allocator if mode.is_gpu else nullcontext():
        _predict(family, denoiser, 1, size, tokens, dtype, references, exchange)
    working = max(inside.values())  # The gradients in flight, while the largest block runs backward.
    outside = total[0] - sum(inside.values())
    plain = total[0] + working // 2
    checkpointed = outside + sum(inputs.values()) + 3 * working // 2
    gaps = max(allocator.reserved / plain, 1.0)
    return Kept(plain, checkpointed, inside, inputs, statistics.median_high(outputs), gaps, attended)


def reserved_for_sampling(
    family: Family,
    denoiser: nn.Module,
    images: int,
    size: Size,
    tokens: int,
    dtype: torch.dtype,
    mode: AsOnDevice,
    references: Sequence[Size] = (),
) -> int:
    """Gives what CUDA's allocator reserves for a forward pass alone."""
    calls: Counter[str] = Counter()
    results: dict[str, Any] = {}

    def run(path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kind = path.rpartition(".")[0] if family.denoiser != "unet" else path
        calls[kind] += 1
        if calls[kind] > BLOCKS_TO_SETTLE:
            return tree_map_only(Tensor, torch.empty_like, results[kind])
        result = forward(*args, **kwargs)
        results[kind] = tree_map_only(Tensor, lambda tensor: tensor.new_empty(()).expand(tensor.shape), result)
        return result

    skipping = wrap_calls(find_blocks(denoiser, family.repeated_blocks), run)
    with torch.no_grad(), skipping, mode, Allocator() as allocator:
        _predict(family, denoiser, images, size, tokens, dtype, references)
    return allocator.reserved
