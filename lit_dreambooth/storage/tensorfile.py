"""safetensors files, one tensor at a time.

The safetensors library reads them. It writes only from a dict that holds every tensor, for which a sharded rank has no
room, and only to a local file, so the writer is ours.
"""

import json
import math
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from safetensors import SafetensorError, safe_open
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
    names = in_file_order(tensors)
    size = 0
    for name in names:
        lazy = tensors[name]
        start = size
        size += math.prod(lazy.shape) * lazy.dtype.itemsize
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


def read_file(path: Path) -> tuple[dict[str, Lazy], dict[str, str]]:
    """Gives a file's tensors and metadata. Raises ValueError for a file that is damaged or cut off.

    The file stays open while one of the tensors is kept, so that it can be read even after it has been removed.
    """
    path.open("rb").close()  # The library calls every file that it cannot open missing.
    try:
        # A mapped file would count toward the process's memory for as long as it is open.
        file = safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise ValueError(f"it is cut off, or is no safetensors file ({error})") from error

    def lazy(name: str) -> Lazy:
        entry = file.get_slice(name)
        if entry.get_dtype() not in DTYPES:
            raise UnknownType(f"it holds tensors of the type {entry.get_dtype()}")
        # The copy is aligned as torch's own tensors are, on which a CPU kernel's rounding can depend.
        return Lazy(tuple(entry.get_shape()), DTYPES[entry.get_dtype()], lambda: file.get_tensor(name).clone())

    return {name: lazy(name) for name in file.offset_keys()}, file.metadata() or {}


def read(open_file: Callable[[], IO[Any]]) -> tuple[dict[str, Lazy], dict[str, str]]:
    """Does the same for a stream, through a temporary copy."""
    with open_file() as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        return read_file(Path(copy.name))
