"""The one place that names the GPU backend. The rest of the package asks here, and never calls `torch.cuda`.

`torch.accelerator` cannot take this place: it has no device names or sizes, and it would also pick up backends, such
as Apple's, that this package does not support.
"""

from typing import Any

import torch

TYPE = "cuda"
"""The device type of a GPU in torch and in Lightning. ROCm goes by this name too."""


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


def empty_cache() -> None:
    """Gives the memory of freed tensors back to the driver. It does nothing where no GPU is in use."""
    backend().empty_cache()
