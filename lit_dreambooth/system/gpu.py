"""The one place that names the GPU backend. The rest of the package asks here, and never calls `torch.cuda`.

`torch.accelerator` cannot take this place: it has no device names or sizes, and it would also pick up backends, such
as Apple's, that this package does not support.
"""

from contextlib import suppress
from typing import Any

import torch

TYPE = "cuda"
"""The device type of a GPU in torch and in Lightning. ROCm goes by this name too."""
FIRST_WITH_BF16 = (8, 0)
"""This is Ampere's compute capability."""
CONTEXT_BYTES = 450 << 20
"""A process's CUDA context takes about this much of a GPU as it starts."""
LATE_CONTEXT_BYTES = 100 << 20
"""It grows as kernels are loaded on their first use."""

_caps_before: dict[torch.device, float] = {}
_largest_cached: dict[str, tuple[int, ...]] = {}


def backend() -> Any:
    """Returns torch's module for GPUs, which is `torch.cuda`."""
    return torch.get_device_module(TYPE)


def is_gpu(device: torch.device) -> bool:
    return device.type == TYPE


def visible() -> list[torch.device]:
    """Returns the GPUs that this process can see."""
    return [torch.device(TYPE, index) for index in range(backend().device_count())]


def total_memory(device: torch.device) -> int:
    """Returns the GPU's size in bytes."""
    return int(backend().get_device_properties(device).total_memory)


def has_bf16(device: torch.device) -> bool:
    return bool(torch.version.hip) or backend().get_device_capability(device) >= FIRST_WITH_BF16


def usable_memory(device: torch.device) -> int:
    """Returns the GPU's size, less what other programs hold and what a cap on torch's allocator keeps from us."""
    free, total = backend().mem_get_info(device)
    cap = _caps_before.get(device) or backend().get_per_process_memory_fraction(device)
    return min(min(free + backend().memory_reserved(device), int(cap * total)) + CONTEXT_BYTES, total)


def cap_allocator(device: torch.device) -> None:
    """Has torch run out of memory where the GPU does. Under WSL the driver would spill into RAM, and crawl."""
    if is_gpu(device):
        _caps_before.setdefault(device, backend().get_per_process_memory_fraction(device))
        for_tensors = max(usable_memory(device) - CONTEXT_BYTES - LATE_CONTEXT_BYTES, 0)
        backend().set_per_process_memory_fraction(for_tensors / total_memory(device), device)


def lift_cap(device: torch.device) -> None:
    if device in _caps_before:
        backend().set_per_process_memory_fraction(_caps_before.pop(device), device)


def _free_cached_blocks() -> None:
    with suppress(RuntimeError):  # Up to torch 2.12 it asserts for good after a failed capture: pytorch#180395.
        backend().empty_cache()


def empty_cache() -> None:
    """Gives the memory of freed tensors back to the driver. It does nothing where no GPU is in use."""
    _free_cached_blocks()
    _largest_cached.clear()


def make_room_for(work: str, size: tuple[int, ...]) -> None:
    """Work of a new largest size cannot reuse the blocks that smaller work left in torch's cache, so they are freed."""
    if size > _largest_cached.get(work, ()):
        _largest_cached[work] = size
        _free_cached_blocks()
