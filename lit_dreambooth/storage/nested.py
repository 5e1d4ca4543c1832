"""Nested values as JSON and tensors by name, so that a checkpoint needs no pickle."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_dreambooth.storage.tensorfile import Lazy

TENSOR_PREFIX = "extras/"
COLLECTIONS = {"list": list, "tuple": tuple, "set": set}


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


class Packer:
    """Tensors go into `tensors`, and the `trained` weights are referred to by name."""

    def __init__(self, trained: Mapping[str, nn.Parameter], tensors: dict[str, Lazy], device: torch.device) -> None:
        self._trained = trained
        self._names = {id(weight): name for name, weight in trained.items()}
        self._device = device
        self._tensors = tensors

    def pack_items(self, values: Mapping[Any, Any]) -> dict[str, Any]:
        """Leaves out what is no data, such as a function. The constructor makes that again."""
        items = []
        for key, value in values.items():
            with suppress(TypeError):
                items.append([self.pack(key), self.pack(value)])
        return {"dict": items}

    def pack(self, value: Any) -> Any:
        """Raises TypeError for what is no data."""
        if isinstance(value, np.generic):
            return value.item()
        if is_plain(value):
            return value
        if id(value) in self._names:
            return {"weight": self._names[id(value)]}
        if isinstance(value, Tensor):
            name = f"{TENSOR_PREFIX}{len(self._tensors)}"
            self._tensors[name] = Lazy.of(value)
            return {"tensor": name, "on_host": value.device != self._device}
        if isinstance(value, np.ndarray):
            return {"array": self.pack(value.tolist()), "dtype": value.dtype.str}
        if isinstance(value, Path):
            return {"path": str(value)}
        if type(value) is deque:
            return {"deque": [self.pack(item) for item in value], "maxlen": value.maxlen}
        if type(value) in COLLECTIONS.values():
            return {type(value).__name__: [self.pack(item) for item in value]}
        if type(value) in (dict, OrderedDict):
            return {"dict": [[self.pack(key), self.pack(item)] for key, item in value.items()]}
        raise TypeError(f"a {type(value).__name__} is no data")

    def unpack(self, packed: Any) -> Any:
        if not isinstance(packed, dict):
            return packed
        if "weight" in packed:
            return self._trained[packed["weight"]]
        if "tensor" in packed:
            return self._tensors[packed["tensor"]].load().to("cpu" if packed["on_host"] else self._device)
        if "array" in packed:
            return np.array(self.unpack(packed["array"]), packed["dtype"])
        if "path" in packed:
            return Path(packed["path"])
        if "deque" in packed:
            return deque(map(self.unpack, packed["deque"]), packed["maxlen"])
        if "dict" in packed:
            return {self.unpack(key): self.unpack(item) for key, item in packed["dict"]}
        ((kind, items),) = packed.items()
        return COLLECTIONS[kind](map(self.unpack, items))
