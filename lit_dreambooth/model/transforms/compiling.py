"""torch.compile, block by block."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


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


def _compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(_plain, args)), {name: _plain(value) for name, value in kwargs.items()}
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if not any(tensor.requires_grad for tensor in tensors):  # A LoRA's first block would need code of its own.
            return forward(*args, **kwargs)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, _varying_axes(tensor))
        return compiled(*args, **kwargs)

    return run


def compile_blocks(blocks: Iterable[nn.Module], cache: Path) -> None:
    """Equal blocks share their compiled code, and one graph with symbolic sizes serves every bucket."""
    from torch._dynamo import config
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir
    from torch.fx.experimental import _config as shapes

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR") in (None, default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)  # torch's own place is lost with a job's node.
    config.recompile_limit = max(config.recompile_limit, 128)  # It counts over all blocks of a class.
    shapes.use_duck_shape = False  # Or a square bucket's graph would serve squares alone.
    for block in blocks:
        block.forward = _compiled(block.forward)


def uncompile_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        vars(block).pop("forward", None)
