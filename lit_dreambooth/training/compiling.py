"""torch.compile, block by block."""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def eager() -> AbstractContextManager[object]:
    """For sampling, whose few passes would not repay compiling them."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def _with_contiguous_sequences(forward: Callable[..., Any]) -> Callable[..., Any]:
    """SD 1.x and SD 3 pass on transposed ones, for which torch 2.13's CPU kernels give a LoRA wrong gradients."""

    def plain(value: Any) -> Any:
        return value.contiguous() if isinstance(value, Tensor) and value.ndim == 3 else value

    return lambda *args, **kwargs: forward(*map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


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
        block.forward = _with_contiguous_sequences(torch.compile(block.forward, dynamic=True))


def uncompile_blocks(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        vars(block).pop("forward", None)
