"""safetensors files, one tensor at a time.

The safetensors library writes from a dict that holds every tensor, and reads local files only. A sharded rank has
no room for that dict, and a run's folder may be a bucket.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
MAX_HEADER_BYTES = 100_000_000


class UnknownType(ValueError):
    """A file is whole, and has tensors of a type that is not in `DTYPES`."""


@dataclass(frozen=True)
class Lazy:
    """A tensor that is read, or gathered from its shards, only when asked for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    load: Callable[[], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "Lazy":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.detach)

    def to(self, dtype: torch.dtype) -> "Lazy":
        return Lazy(self.shape, dtype, lambda: self.load().to(dtype))


def in_file_order(tensors: Mapping[str, Lazy]) -> list[str]:
    """Wide types first, which keeps every tensor aligned."""
    return sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)


def _bytes_of(tensor: Tensor) -> memoryview:
    """The tensor must be contiguous. One of a single element counts as such with any stride, so that is set here."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write(file: IO[bytes], tensors: Mapping[str, Lazy], metadata: Mapping[str, str] | None = None) -> dict[str, int]:
    """Writes the tensors, and returns the file's size and checksum."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    names, size = in_file_order(tensors), 0
    for name in names:
        lazy = tensors[name]
        start, size = size, size + math.prod(lazy.shape) * lazy.dtype.itemsize
        header[name] = {"dtype": DTYPE_NAMES[lazy.dtype], "shape": lazy.shape, "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    file.write(head)
    checksum = zlib.crc32(head)
    for name in names:
        lazy = tensors[name]
        data = _bytes_of(lazy.load().detach().to("cpu", lazy.dtype).reshape(lazy.shape).contiguous())
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    return {"size": len(head) + size, "crc32": checksum}


def read(open_file: Callable[[], IO[Any]]) -> tuple[dict[str, Lazy], dict[str, str]]:
    """A file's tensors and metadata. Raises ValueError for a file that is no safetensors file, or is cut off."""
    with open_file() as file:
        length = int.from_bytes(file.read(8), "little")
        if not 2 <= length <= MAX_HEADER_BYTES:
            raise ValueError("it is no safetensors file")
        try:
            header = json.loads(file.read(length))
            metadata = header.pop("__metadata__", None) or {}
            unknown = sorted({entry["dtype"] for entry in header.values()} - DTYPES.keys())
            places: dict[str, Any] = {
                name: (tuple(entry["shape"]), DTYPES.get(entry["dtype"]), *entry["data_offsets"])
                for name, entry in header.items()
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError("its header is damaged") from error
        if unknown:
            raise UnknownType(f"it holds tensors of the type {unknown[0]}")
        if file.seek(0, 2) < 8 + length + max((end for *_, end in places.values()), default=0):
            raise ValueError("it is cut off")

    def lazy(shape: tuple[int, ...], dtype: torch.dtype, start: int, _end: int) -> Lazy:
        def load() -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            if tensor.numel():
                with open_file() as file:
                    file.seek(8 + length + start)
                    file.readinto(_bytes_of(tensor))  # type: ignore[attr-defined]
            return tensor

        return Lazy(shape, dtype, load)

    return {name: lazy(*place) for name, place in places.items()}, metadata
