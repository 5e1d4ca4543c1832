"""torch.compile, block by block."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

STREAMS = ("hidden_states", "encoder_hidden_states", "x")
"""These arguments of a transformer's block are its tokens."""


def eager() -> AbstractContextManager[object]:
    """For sampling, whose few passes would not repay compiling them."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _varying_axes(tensor: Tensor) -> list[int]:
    """Gives the axes of images, tokens and pixels. With symbolic widths too, a block takes five times as long."""
    width_axis = 1 if tensor.ndim == 4 else tensor.ndim - 1
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if size > 1 and (axis != width_axis or tensor.dtype == torch.bool)
    ]


def _plain(value: Any) -> Any:
    """SD 1.x and SD 3 pass on transposed sequences, for which torch 2.13's CPU kernels give a LoRA wrong gradients."""
    return value.contiguous() if isinstance(value, Tensor) and value.ndim == 3 else value


def _checkpointed(forward: Callable[..., Any], options: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **options, **kwargs)


def _tensors_in(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _compiled(block: nn.Module, is_transformer: bool) -> Callable[..., Any]:
    forward = block.forward
    signature = inspect.signature(forward)
    # The patterns would turn each sum of a LoRA's and its base's products into an addmm, which copies the sum first.
    options: dict[str, Any] = {"options": {"pattern_matcher": False}} if is_transformer else {}
    whole = torch.compile(forward, **options)
    checkpointed = torch.compile(_checkpointed, **options) if is_transformer else None
    trains = any(weight.requires_grad for weight in block.parameters())

    def run(*args: Any, recompute: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        """With `recompute`, which holds more of `checkpoint`'s arguments, the block is checkpointed."""
        args, kwargs = tuple(map(_plain, args)), {name: _plain(value) for name, value in kwargs.items()}
        if not any(tensor.requires_grad for tensor in _tensors_in((args, kwargs))):
            if not (is_transformer and trains and torch.is_grad_enabled()):
                return forward(*args, **kwargs)
            # A LoRA's first block would need code of its own, unless it gives its tokens a gradient as the others do.
            bound = signature.bind(*args, **kwargs)
            streams = {id(value) for name, value in bound.arguments.items() if name in STREAMS}
            args, kwargs = tree_map_only(
                Tensor, lambda one: one.detach().requires_grad_() if id(one) in streams else one, (args, kwargs)
            )
        for tensor in _tensors_in((args, kwargs)):
            torch._dynamo.maybe_mark_dynamic(tensor, _varying_axes(tensor))
        if checkpointed and recompute is not None:
            return checkpointed(forward, recompute, *args, **kwargs)
        return whole(*args, **kwargs)

    return run


def is_compiled(block: nn.Module) -> bool:
    return "forward" in vars(block)


def compile_blocks(blocks: Iterable[nn.Module], cache: Path, is_transformer: bool = False) -> None:
    """Equal blocks share their compiled code, and one graph with symbolic sizes serves every bucket."""
    from torch._dynamo import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    from torch.fx.experimental import _config as shapes

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)  # torch's own place is lost with a job's node.
    config.recompile_limit = max(config.recompile_limit, 128)  # It counts over all blocks of a class.
    shapes.use_duck_shape = False  # Or a square bucket's graph would serve squares alone.
    config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # Joined layers hand each other their outputs.
    for block in blocks:
        block.forward = _compiled(block, is_transformer)


def uncompile_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        vars(block).pop("forward", None)
