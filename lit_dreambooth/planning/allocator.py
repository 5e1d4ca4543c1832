"""What CUDA's caching allocator would reserve for some work, from a run of that work on empty tensors.

The rules are those of torch's CUDACachingAllocator.cpp for blocks over 1 MB. Smaller ones add up to little.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MB = 1 << 20
SMALL_BYTES = MB
OWN_SEGMENT_FROM = 10 * MB
SHARED_SEGMENT_BYTES = 20 * MB
SEGMENT_MULTIPLE = 2 * MB


@dataclass(eq=False)
class _Block:
    segment: int
    start: int
    size: int


class Allocator(TorchDispatchMode):
    """Follows the tensors that are made while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.reserved = 0
        self._free: list[_Block] = []

    def _allocate(self, size: int) -> _Block:
        """Takes the smallest free block that is large enough, or else a new segment."""
        fitting = [block for block in self._free if block.size >= size]
        if fitting:
            block = min(fitting, key=lambda block: block.size)
            self._free.remove(block)
        else:
            rounded = -(-size // SEGMENT_MULTIPLE) * SEGMENT_MULTIPLE
            block = _Block(self.reserved, 0, rounded if size >= OWN_SEGMENT_FROM else SHARED_SEGMENT_BYTES)
            self.reserved += block.size
        if block.size - size > SMALL_BYTES:
            self._free.append(_Block(block.segment, block.start + size, block.size - size))
            block.size = size
        return block

    def _release(self, block: _Block) -> None:
        """Joins the block with its free neighbours in the same segment."""
        for other in [other for other in self._free if other.segment == block.segment]:
            if other.start + other.size == block.start or block.start + block.size == other.start:
                self._free.remove(other)
                block = _Block(block.segment, min(block.start, other.start), block.size + other.size)
        self._free.append(block)

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(tensor.untyped_storage()) for tensor in tree_leaves((args, kwargs)) if isinstance(tensor, Tensor)}
        for storage in (tensor.untyped_storage() for tensor in tree_leaves(result) if isinstance(tensor, Tensor)):
            if storage.nbytes() > SMALL_BYTES and id(storage) not in given:
                weakref.finalize(storage, self._release, self._allocate(storage.nbytes()))
        return result
