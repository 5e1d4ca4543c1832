"""Results of a denoiser's parts that depend only on the shape of its input, such as rotary tables."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

_RESULTS: WeakKeyDictionary[nn.Module, dict[Hashable, Any]] = WeakKeyDictionary()


@contextmanager
def computed_once(part: nn.Module, key: Hashable) -> Iterator[None]:
    """Meanwhile, the part gives what it first gave for that key. The part must have no weights.

    No result is ever dropped, since a CUDA graph may read it. A run has few shapes.
    """
    results = _RESULTS.setdefault(part, {})
    compute = part.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if key not in results:
            with torch.inference_mode(False):  # Training may use it after validation has made it.
                results[key] = compute(*args, **kwargs)
        return results[key]

    part.forward = forward
    try:
        yield
    finally:
        del part.forward
