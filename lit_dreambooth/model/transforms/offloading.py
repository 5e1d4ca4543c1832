"""Keeps blocks' frozen weights on the host, and brings each to the device just before its block runs.

The device has two slots, and the blocks take turns in them. While one block runs, a side stream copies the next one
into the other slot. A waiting weight is always a view of its slot, so what autograd saved is right again once the block
is back. Its values are those of another block at any time when its own does not run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_dreambooth.model.transforms.quantized import QuantizedLinear
from lit_dreambooth.system import gpu, pinning

T = TypeVar("T")
SLOTS = 2
ALIGNMENT = 256
"""Each weight starts at a multiple of so many bytes, which the fastest matrix kernels need."""
PIECE_BYTES = 32 << 20
"""torch rounds each pinned allocation up to a power of two, so a block is pinned in pieces of such a size."""
FORWARD = 1
BACKWARD = -1


def spread(blocks: Sequence[T], count: int) -> list[T]:
    """Picks so many evenly, so that the blocks between them give the copies time. It picks all if there are fewer."""
    count = min(count, len(blocks))
    return [blocks[(place + 1) * len(blocks) // count - 1] for place in range(count)]


def can_wait(block: nn.Module) -> bool:
    """A convolution's kernel is laid out and folded once, so a UNet's residual blocks stay on the device."""
    return not any(isinstance(layer, nn.Conv2d) for layer in block.modules())


def is_lora(path: str) -> bool:
    """Says whether the path leads to an adapter's own weights, of whichever kind."""
    return any(part.startswith(("lora_", "lokr_")) for part in path.split("."))


def waiting_tensors(block: nn.Module) -> list[str]:
    """Names a block's frozen matrices. Its biases, norms and LoRAs are small, and stay on the device."""
    names = []
    for path, layer in block.named_modules():
        if isinstance(layer, QuantizedLinear):
            names += [f"{path}.levels", f"{path}.scale"]
        elif isinstance(layer, nn.Linear) and not layer.weight.requires_grad and not is_lora(path):
            names.append(f"{path}.weight")
    return names


def waiting_bytes(block: nn.Module) -> int:
    return _HostCopy.layout(block)[1]


def is_waiting(layer: nn.Module) -> bool:
    return bool(vars(layer).get("waits_on_host"))


class _Place(NamedTuple):
    """Where a layer's tensor lies among its block's bytes."""

    layer: nn.Module
    attribute: str
    start: int
    like: Tensor

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.attribute)

    def within(self, flat: Tensor) -> Tensor:
        return flat[self.start : self.start + self.like.nbytes].view(self.like.dtype).view(self.like.shape)


class _HostCopy:
    def __init__(self, block: nn.Module, is_pinned: bool) -> None:
        self.places, self.size = self.layout(block)
        sizes = [min(PIECE_BYTES, self.size - start) for start in range(0, self.size, PIECE_BYTES)]
        allocate = pinning.empty if is_pinned else partial(torch.empty, device="cpu")
        self._pieces = [allocate((size,), dtype=torch.uint8) for size in sizes]
        for place in self.places:
            self._store(place.tensor.detach().flatten().view(torch.uint8), place.start)
            place.tensor.data = place.tensor.new_empty(0)
            vars(place.layer)["waits_on_host"] = True

    def _store(self, data: Tensor, start: int) -> None:
        while len(data):
            number, offset = divmod(start, PIECE_BYTES)
            target = self._pieces[number][offset : offset + len(data)]
            target.copy_(data[: len(target)])
            data = data[len(target) :]
            start += len(target)

    @staticmethod
    def layout(block: nn.Module) -> tuple[list[_Place], int]:
        places = []
        size = 0
        for name in waiting_tensors(block):
            path, _, attribute = name.rpartition(".")
            layer = block.get_submodule(path)
            like = torch.empty_like(getattr(layer, attribute), device="meta")
            places.append(_Place(layer, attribute, size, like))
            size += -(-like.nbytes // ALIGNMENT) * ALIGNMENT
        return places, size

    def send(self, slot: Tensor) -> None:
        for target, piece in zip(slot[: self.size].split(PIECE_BYTES), self._pieces, strict=True):
            target.copy_(piece, non_blocking=True)


class _Slot:
    def __init__(self, size: int, device: torch.device) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self._holds: _HostCopy | None = None
        self._stream = gpu.backend().Stream(device) if gpu.is_gpu(device) else None
        if self._stream:
            self.bytes.record_stream(self._stream)  # It may be freed while a copy is under way.

    def fetch(self, block: _HostCopy) -> None:
        if self._holds is block:
            return
        self._holds = None
        if self._stream:
            self._wait_for_last_user()
            with gpu.backend().stream(self._stream):
                block.send(self.bytes)
        else:
            block.send(self.bytes)
        self._holds = block

    def _wait_for_last_user(self) -> None:
        assert self._stream
        self._stream.wait_stream(gpu.backend().current_stream(self.bytes.device))

    def wait_for_copy(self) -> None:
        """The device waits, and the host goes on."""
        if self._stream:
            gpu.backend().current_stream(self.bytes.device).wait_stream(self._stream)


class Offloader:
    """`take` the blocks, and then `place` them."""

    def __init__(self) -> None:
        self._by_position: dict[int, _HostCopy] = {}
        self._blocks: list[_HostCopy] = []
        self._slots: list[_Slot] = []
        self._running: _HostCopy | None = None

    def take(self, block: nn.Module, position: int, device: torch.device) -> None:
        """Moves the block's frozen matrices to the host, from where they will go to that device.

        Blocks are fetched ahead in the order of their positions. If they run in another order, that is only slower.
        """
        with torch.inference_mode(False):
            copy = self._by_position[position] = _HostCopy(block, is_pinned=gpu.is_gpu(device))
        block.register_forward_pre_hook(partial(self._enter, copy, FORWARD))
        block.register_forward_hook(partial(self._after_forward, copy), with_kwargs=True)

    def place(self, device: torch.device) -> None:
        """Makes the slots. Call it once the rest of the model is on the device."""
        self._blocks = [block for _, block in sorted(self._by_position.items())]
        turns = [self._blocks[first::SLOTS] for first in range(min(SLOTS, len(self._blocks)))]
        with torch.inference_mode(False):
            self._slots = [_Slot(max(block.size for block in blocks), device) for blocks in turns]
            for slot, blocks in zip(self._slots, turns, strict=True):
                for place in (place for block in blocks for place in block.places):
                    place.tensor.data = place.within(slot.bytes)

    def release(self) -> None:
        """Frees the slots, until the next `place`."""
        with torch.inference_mode(False):
            for place in (place for block in self._blocks for place in block.places):
                place.tensor.data = place.tensor.new_empty(0)
        self._slots = []
        self._running = None

    def _enter(self, block: _HostCopy, direction: int, *_: object) -> None:
        if block is self._running:  # The backward pass turns here, or computes the block again.
            return
        self._running = None
        number = self._blocks.index(block)
        slot = self._slots[number % SLOTS]
        slot.fetch(block)
        slot.wait_for_copy()
        following = number + direction
        if 0 <= following < len(self._blocks):
            self._slots[following % SLOTS].fetch(self._blocks[following])
        self._running = block

    def _after_forward(self, block: _HostCopy, _module: nn.Module, args: tuple, kwargs: dict, result: Any) -> None:
        """Autograd runs later operators first, so one block's backward pass ends before the next one's begins."""
        passed_on = {id(value) for value in tree_leaves((args, kwargs))}
        for output in tree_leaves(result):
            if isinstance(output, Tensor) and output.grad_fn and id(output) not in passed_on:
                output.grad_fn.register_prehook(partial(self._enter, block, BACKWARD))
