"""Latents and text embeddings on disk, one file for each, named by all that decides its content."""

import json
import struct
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from lit_dreambooth.data.cache.folder import Cache, touch
from lit_dreambooth.storage import atomic_file

VERSION = 1
_HEAD = struct.Struct("<4sIQI")
"""A file starts with a mark, the version, a checksum of the rest, and the length of the JSON that lists its tensors."""
_MARK = b"LDBE"
_MEMORY_BYTES = 32 * 2**20


class Raw(NamedTuple):
    """This holds a tensor as bytes.

    Numpy can stack these for any dtype, and unlike torch starts no threads to do so.
    """

    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray


Entry = dict[str, Raw]


def to_entry(tensors: Mapping[str, Tensor]) -> Entry:
    return {
        name: Raw(
            str(tensor.dtype).removeprefix("torch."),
            tuple(tensor.shape),
            tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy(),
        )
        for name, tensor in tensors.items()
    }


def stack(raws: Sequence[Raw]) -> Tensor:
    data = np.concatenate([raw.data for raw in raws])
    dtype, shape, _ = raws[0]
    if dtype == "bfloat16":  # Numpy has no such type.
        return torch.from_numpy(data).view(torch.bfloat16).view(len(raws), *shape)
    return torch.from_numpy(data.view(dtype).reshape(len(raws), *shape))


def serialize(entry: Entry) -> bytes:
    listing = json.dumps([(name, raw.dtype, raw.shape, len(raw.data)) for name, raw in entry.items()]).encode()
    body = b"".join([listing, *(raw.data.tobytes() for raw in entry.values())])
    return _HEAD.pack(_MARK, VERSION, xxhash.xxh3_64_intdigest(body), len(listing)) + body


def _parse(data: bytes) -> Entry | None:
    if len(data) < _HEAD.size:
        return None
    mark, version, checksum, listing_length = _HEAD.unpack_from(data)
    if mark != _MARK or version != VERSION:
        return None
    if checksum != xxhash.xxh3_64_intdigest(memoryview(data)[_HEAD.size :]):
        return None
    entry = {}
    offset = _HEAD.size + listing_length
    try:
        for name, dtype, shape, size in json.loads(data[_HEAD.size : offset]):
            entry[name] = Raw(dtype, tuple(shape), np.frombuffer(data, np.uint8, size, offset))
            offset += size
    except ValueError:
        return None
    return entry


class Encodings:
    """A damaged or deleted entry reads as a missing one."""

    def __init__(self, cache: Cache) -> None:
        self._folder = str(cache.encodings)
        self._memory: dict[str, Entry] = {}
        self._memory_bytes = 0
        self._lock = threading.Lock()

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name[:2]}/{name}"

    def has(self, name: str) -> bool:
        return touch(self._path(name))

    def get(self, name: str) -> Entry | None:
        if name in self._memory:
            return self._memory[name]
        try:
            with open(self._path(name), "rb", buffering=0) as file:
                data = file.read()
        except OSError:
            return None
        entry = _parse(data)
        # The first entries stay in memory: that is all of a few photos, and any prompt that images share.
        with self._lock:
            if entry is not None and self._memory_bytes + len(data) <= _MEMORY_BYTES:
                self._memory[name] = entry
                self._memory_bytes += len(data)
        return entry

    def put(self, name: str, data: bytes) -> None:
        # The checksum catches what a power cut leaves, so there is no need to wait for the disk.
        with atomic_file(Path(self._path(name)), durable=False) as file:
            file.write(data)
