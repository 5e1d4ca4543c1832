"""CUDA's rules for an operator's arguments: which devices may meet, and when the host has to wait."""

from typing import Any

import torch
from torch import Tensor

from twin import pinning

INDEXING = ("index.Tensor", "_index_put_impl_")
JOINING = ("cat", "stack")


def check_devices(name: str, tensors: list[Tensor], kwargs: dict[str, Any]) -> None:
    """Raises where CUDA would."""
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'twin' device type for generator but found 'cpu'")
    if name in ("copy_", "_foreach_copy_"):
        return
    if name in INDEXING and not tensors[0].is_cpu:  # Indices may come from the host.
        tensors = [tensor for tensor in tensors if not tensor.is_cpu or tensor.is_floating_point()]
    if name not in JOINING:  # A CPU tensor with no dimensions passes as a number.
        tensors = [tensor for tensor in tensors if not tensor.is_cpu or tensor.ndim > 0]
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {found}")


def needs_values(operator: torch._ops.OpOverload) -> bool:
    """Whether the host must read the device's values to make the result, as for `item` or `nonzero`."""
    return torch.Tag.data_dependent_output in operator.tags or torch.Tag.dynamic_output_shape in operator.tags


def copy_waits(target: Tensor, source: Tensor, non_blocking: bool = False) -> bool:
    """A copy between the host and a card runs in the background only if asked to, and only with pinned memory."""
    if target.is_cpu == source.is_cpu:
        return False
    return not (non_blocking and pinning.is_pinned(target if target.is_cpu else source))


def indexing_waits(indices: list[Tensor | None]) -> bool:
    """Indices on the host are copied over first, and a mask's true entries are counted."""
    return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in indices)
